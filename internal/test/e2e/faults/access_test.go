//go:build linux

package faults

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/proctest"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

func TestAClusterOnTheDocumentedPermissions(t *testing.T) {
	t.Parallel()
	for i, name := range []string{"nkeys", "credentials"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := &rig{T: t, link: links[len(links)-1]} // local sends no credit by NATS
			a := either(i == 0, r.byNkeys, r.byCredentials)()
			nodes, tls := r.cluster(a)
			as := func(role string, node int, args ...string) []string {
				r.url = nodes[node].ClientURL()
				return slices.Concat(args, tls, a.flags[role])
			}
			observe := func(node int, consumers ...*sink) *proctest.Process {
				var ls *proctest.Process
				r.eventually("the observer to see every consumer", func() bool {
					ls = proctest.Command(t, "penstock", append(as(observerRole, node, "ls", stream, "--json"), "--nats="+r.url)...).Start()
					return ls.Wait() == 0 && !slices.ContainsFunc(consumers, func(c *sink) bool { return !strings.Contains(ls.Stdout(), nameOf(c.Process)) })
				})
				return ls
			}

			s := r.source(small, as(producerRole, 0, "--wait=2", "--slots=16")...)
			first, second := r.sink(as(consumerRole, 0, "--slots=2")...), r.sink(as(consumerRole, 1, "--slots=2")...)
			s.flow(first, second)
			first.more(5)
			everyone := []*proctest.Process{s.Process, first.Process, second.Process, observe(2, first, second)}

			nodes[0].Shutdown() // the only one that the producer was told of
			first.more(10)
			third := r.sink(as(consumerRole, 2, "--slots=2", "--link="+links[0])...)
			third.more(5)
			everyone = append(everyone, third.Process, observe(1, first, second, third))

			const denied = "Permissions Violation"
			r.consumer(as(observerRole, 1)...).Exits(1, denied)
			r.pattern(as(observerRole, 1)...).Exits(1, denied)
			for _, other := range []string{"site", "site.cam1", "site.cam0.left"} {
				proctest.Command(t, "consumer", as(consumerRole, 1, other)...).End(r.url).Start().Exits(1, denied)
			}
			r.consumer(tls...).Exits(1, "cannot connect to NATS")
			r.consumer(slices.Concat(tls[:1], a.flags[consumerRole])...).Exits(1, "cannot connect to NATS")

			sent := s.end()
			r.pattern(as(consumerRole, 1)...).Exits(1, denied) // the name is free by now
			third.reconcile(sent)
			for _, c := range []*sink{first, second} {
				if n := c.hasAll(sent).Reconnects; n > 0 {
					t.Errorf("%d reconnections", n)
				}
			}
			for _, p := range everyone {
				r.neverSays(p, append(a.secrets, denied)...)
			}
		})
	}
}

// Each permission is taken away in turn, and then its role must be refused it.
func TestEveryDocumentedPermissionIsNeeded(t *testing.T) {
	t.Parallel()
	r := &rig{T: t, link: links[len(links)-1]}
	_, roles := r.documented()
	for name, may := range roles {
		for action, subjects := range may {
			for i, subject := range subjects {
				t.Run(fmt.Sprint(name, " ", action, " ", subject), func(t *testing.T) {
					r := &rig{T: t, link: r.link}
					less := role{"publish": may["publish"], "subscribe": may["subscribe"]}
					less[action] = append(slices.Delete(slices.Clone(subjects), i, i+1), "nothing") // an empty list allows all
					permissions, err := json.Marshal(less)
					testenv.NoError(r, err)
					r.url = r.serve(fmt.Sprintf("authorization {users: [{user: any, password: any}, {user: less, password: less, permissions: %s}]}", permissions)).ClientURL()
					as := func(role string) []string {
						user := either(role == name, "less", "any")
						return []string{"--user=" + user, "--password=" + user}
					}
					ran := map[string]*proctest.Process{
						producerRole: r.pattern(append(as(producerRole), "--frame-bytes=64", "--fps=20", "--slots=2")...),
						consumerRole: r.consumer(append(as(consumerRole), "--slots=2")...),
					}
					r.eventually("the refusal", func() bool {
						if ls := ran[observerRole]; (name == observerRole || strings.Contains(subject, ".report.")) && (ls == nil || ls.Exited() && !logged(ls, "Violation")) {
							ran[observerRole] = proctest.Command(t, "penstock", append(as(observerRole), "ls", stream, "--nats="+r.url)...).Start()
						}
						return logged(ran[name], "Violation for "+either(action == "publish", "Publish", "Subscription"), strings.TrimSuffix(subject, "*"))
					})
				})
			}
		}
	}
}
