//go:build linux

package faults

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats-server/v2/conf"
	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nkeys"

	"github.com/penstock-go/penstock/internal/cli/natsd"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

const (
	producerRole = "PRODUCER"
	consumerRole = "CONSUMER"
	observerRole = "OBSERVER"
)

// A role's subjects, under "publish" and "subscribe".
type role map[string][]string

// documented returns the permissions in docs/guides/security.md, as they are written and as NATS reads them.
func (r *rig) documented() (block string, roles map[string]role) {
	page, err := os.ReadFile(filepath.Join(testenv.ModuleRoot(r), "docs", "guides", "security.md"))
	testenv.NoError(r, err)
	_, block, _ = strings.Cut(string(page), "```conf\n")
	block, _, _ = strings.Cut(block, "```")
	parsed, err := conf.Parse(block)
	testenv.NoError(r, err)
	roles = map[string]role{}
	for _, name := range []string{producerRole, consumerRole, observerRole} {
		roles[name] = role{}
		for action, subjects := range parsed[name].(map[string]any) {
			for _, subject := range subjects.([]any) {
				roles[name][action] = append(roles[name][action], subject.(string))
			}
		}
	}
	return block, roles
}

func (r *rig) file(name string, data []byte) string {
	path := filepath.Join(r.TempDir(), name)
	testenv.NoError(r, os.WriteFile(path, data, 0o600))
	return path
}

// certificate makes one that is its own authority, and suits servers, routes and clients alike.
func (r *rig) certificate() (certFile, keyFile string) {
	public, private, err := ed25519.GenerateKey(nil)
	testenv.NoError(r, err)
	template := &x509.Certificate{
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	testenv.NoError(r, err)
	key, err := x509.MarshalPKCS8PrivateKey(private)
	testenv.NoError(r, err)
	return r.file("cert.pem", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert})),
		r.file("key.pem", pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}))
}

// An access is a server's configuration of who may do what, and the flags by which each role logs in.
type access struct {
	config  string
	flags   map[string][]string
	secrets []string
}

func (r *rig) newKey(kind nkeys.PrefixByte) (pair nkeys.KeyPair, public string, seed []byte) {
	pair, err := nkeys.CreatePair(kind)
	testenv.NoError(r, err)
	public, err = pair.PublicKey()
	testenv.NoError(r, err)
	seed, err = pair.Seed()
	testenv.NoError(r, err)
	return pair, public, seed
}

// byNkeys gives the two ends nkeys, and the observer a password.
func (r *rig) byNkeys() access {
	block, _ := r.documented()
	password := rand.Text()
	a := access{flags: map[string][]string{observerRole: {"--user=observer", "--password=" + password}}, secrets: []string{password}}
	users := fmt.Sprintf("{user: observer, password: %q, permissions: $%s}", password, observerRole)
	for _, name := range []string{producerRole, consumerRole} {
		_, public, seed := r.newKey(nkeys.PrefixByteUser)
		users += fmt.Sprintf(", {nkey: %s, permissions: $%s}", public, name)
		a.flags[name], a.secrets = []string{"--nkey=" + r.file("user.nk", seed)}, append(a.secrets, string(seed))
	}
	a.config = block + "authorization {users: [" + users + "]}"
	return a
}

// byCredentials has an operator's account sign each role's permissions.
func (r *rig) byCredentials() access {
	sign := func(claims jwt.Claims, by nkeys.KeyPair) string {
		token, err := claims.Encode(by)
		testenv.NoError(r, err)
		return token
	}
	operator, operatorID, _ := r.newKey(nkeys.PrefixByteOperator)
	account, accountID, _ := r.newKey(nkeys.PrefixByteAccount)
	a := access{flags: map[string][]string{}, config: fmt.Sprintf("operator: %q\nresolver: MEMORY\nresolver_preload: {%s: %q}",
		sign(jwt.NewOperatorClaims(operatorID), operator), accountID, sign(jwt.NewAccountClaims(accountID), operator))}
	_, roles := r.documented()
	for name, may := range roles {
		_, public, seed := r.newKey(nkeys.PrefixByteUser)
		user := jwt.NewUserClaims(public)
		user.Pub.Allow, user.Sub.Allow = may["publish"], may["subscribe"]
		credentials, err := jwt.FormatUserConfig(sign(user, account), seed)
		testenv.NoError(r, err)
		a.flags[name], a.secrets = []string{"--creds=" + r.file("user.creds", credentials)}, append(a.secrets, string(seed))
	}
	return a
}

func (r *rig) serve(config string) *server.Server {
	r.Helper()
	options, err := server.ProcessConfigFile(r.file("nats.conf", []byte("listen: \"127.0.0.1:-1\"\n"+config)))
	testenv.NoError(r, err)
	options.AuthTimeout = 60 // for a busy machine
	s, err := natsd.Start(options)
	testenv.NoError(r, err)
	r.Cleanup(s.Shutdown)
	return s
}

// cluster starts three nodes that demand a certificate of clients and of each other, and returns the
// flags that show one.
func (r *rig) cluster(a access) (nodes []*server.Server, tlsFlags []string) {
	cert, key := r.certificate()
	tls := fmt.Sprintf("tls {cert_file: %q, key_file: %q, ca_file: %[1]q, verify: true, timeout: 60}", cert, key)
	var routes []string
	for i := range 3 {
		node := r.serve(fmt.Sprintf("server_name: node%d\n%s\ncluster {name: site, listen: \"127.0.0.1:-1\", routes: [%s], pool_size: -1, %[2]s}\n%[4]s",
			i, tls, strings.Join(routes, ", "), a.config))
		nodes, routes = append(nodes, node), append(routes, fmt.Sprintf(`"nats://%v"`, node.ClusterAddr()))
	}
	r.eventually("the cluster to form", func() bool {
		return !slices.ContainsFunc(nodes, func(s *server.Server) bool { return s.NumRemotes() < 2 })
	})
	return nodes, []string{"--tlsca=" + cert, "--tlscert=" + cert, "--tlskey=" + key}
}
