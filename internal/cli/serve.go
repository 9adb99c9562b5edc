package cli

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"net"
	"net/url"
	"os"
	"strconv"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"

	"github.com/penstock-go/penstock/internal/natsd"
)

func init() { subcommands = append(subcommands, serveCommand) }

func serveCommand() *cobra.Command {
	var listen, token string
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run a NATS server for producers and consumers to meet on",
		Long: "Serve runs an embedded NATS server, and prints the URL to join it with. On any address but loopback it\n" +
			"demands a token, and makes one if none is given. For TLS, users or a cluster, run nats-server itself.",
		Example: "  penstock serve\n  penstock serve --listen 0.0.0.0:4222",
		Args:    cobra.NoArgs,
		RunE: action(func(cmd *cobra.Command, _ []string) error {
			drain, _ := interrupts()
			s, urls, err := serve(listen, cmp.Or(token, os.Getenv("NATS_TOKEN")))
			if err != nil {
				return err
			}
			defer s.Shutdown()
			fmt.Fprintln(os.Stderr, "NATS is running. Give producers and consumers this URL, as --nats or NATS_URL:")
			for _, u := range urls {
				fmt.Fprintln(cmd.OutOrStdout(), u)
			}
			<-drain.Done()
			return nil
		}),
	}
	cmd.Flags().StringVar(&listen, "listen", "127.0.0.1:4222", "`HOST[:PORT]` to listen on; port 0 takes any free one")
	cmd.Flags().StringVar(&token, "token", "", "the `TOKEN` that clients must show ($NATS_TOKEN)")
	return cmd
}

// serve starts a server, and returns the URLs by which it can be reached.
func serve(listen, token string) (*server.Server, []string, error) {
	host, port := listen, nats.DefaultPort
	if h, p, err := net.SplitHostPort(listen); err == nil {
		n, err := strconv.ParseUint(p, 10, 16)
		if err != nil {
			return nil, nil, usageError("--listen %s: the port must be a number up to 65535", listen)
		}
		host, port = h, int(n)
	}
	host = cmp.Or(host, "0.0.0.0")
	ip := net.ParseIP(host)
	if token == "" && host != "localhost" && !ip.IsLoopback() {
		token = rand.Text()
	}
	s, err := natsd.Start(&server.Options{Host: host, Port: port, Authorization: token})
	if err != nil {
		return nil, nil, err
	}
	hosts := []string{host}
	if ip.IsUnspecified() {
		hosts = ownAddresses()
	}
	var urls []string
	for _, h := range hosts {
		u := url.URL{Scheme: "nats", Host: net.JoinHostPort(h, strconv.Itoa(s.Addr().(*net.TCPAddr).Port))}
		if token != "" {
			u.User = url.User(token)
		}
		urls = append(urls, u.String())
	}
	return s, urls, nil
}

// ownAddresses lists the addresses by which other hosts might reach this one.
func ownAddresses() (hosts []string) {
	addresses, _ := net.InterfaceAddrs()
	for _, a := range addresses {
		if n, ok := a.(*net.IPNet); ok && n.IP.IsGlobalUnicast() {
			hosts = append(hosts, n.IP.String())
		}
	}
	if len(hosts) == 0 {
		return []string{"127.0.0.1"}
	}
	return hosts
}
