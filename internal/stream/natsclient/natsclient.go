// Package natsclient connects to NATS in the same way for the commands, Go programs and the C library.
//
//	natsclient.go  reads the settings, and turns them into nats.go's options
//	context.go     reads a context file of the nats command-line tool
//	dial.go        connects, and explains a failure
//	trust.go       decides which servers to trust
//	outage.go      logs disconnections and asynchronous errors
package natsclient

import (
	"cmp"
	"fmt"
	"log/slog"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/internal/config"
)

// A Config says how to reach NATS. Set its fields, call [Config.Load], and then call [Config.Dial].
type Config struct {
	URL  string // empty for the default server; if set, it takes precedence over the settings
	Name string // of the client, as the server shows it
	Log  *slog.Logger
	// ReceiveOnly says that this client sends no frames. If it has no token or password either, it has nothing to
	// leak, so it may use a default server that another user runs.
	ReceiveOnly bool
	// Embed, if set, starts a server in this process. It is called before each attempt to reconnect to a server that a
	// producer embedded. It must not use the connection, and may be called once more after the connection is closed.
	Embed func()

	// Set by Load.
	user, password, token, creds, nkey, cert, key, ca string
	tlsFirst                                          bool
	syntax                                            config.Syntax // for naming options in errors
	options                                           []nats.Option
}

// Load reads each setting from the given values, or else from the environment, or else from a NATS context.
func (c *Config) Load(v config.Values, getenv func(string) string) error {
	get := func(o *config.Option) string { return cmp.Or(config.Get[string](v, o), getenv(o.Variable)) }
	c.URL, c.syntax = cmp.Or(c.URL, get(config.NATS)), v.Syntax
	c.user, c.password, c.token = get(config.User), get(config.Password), get(config.Token)
	c.creds, c.nkey = get(config.Creds), get(config.NKey)
	c.cert, c.key, c.ca, c.tlsFirst = get(config.TLSCert), get(config.TLSKey), get(config.TLSCA), config.Get[bool](v, config.TLSFirst)
	if err := c.applyContext(get(config.Context), getenv); err != nil {
		return err
	}
	if err := c.checkSecrets(); err != nil {
		return err
	}
	if c.password == "" {
		c.token = cmp.Or(c.token, c.user) // as in the nats tool, a user without a password may be a token
	}
	return c.buildOptions()
}

func (c *Config) buildOptions() error {
	add := func(options ...nats.Option) { c.options = append(c.options, options...) }
	add((&outageHandler{config: c}).options()...)
	add(nats.Name(c.Name), nats.MaxReconnects(-1), nats.IgnoreAuthErrorAbort(),
		nats.ReconnectWait(250*time.Millisecond), nats.ReconnectJitter(100*time.Millisecond, 250*time.Millisecond),
		nats.PingInterval(5*time.Second), nats.FlusherTimeout(5*time.Second), nats.Token(c.token))
	if c.user != "" {
		add(nats.UserInfo(c.user, c.password))
	}
	if c.URL == "" && (!c.ReceiveOnly || c.token+c.password != "") {
		add(nats.SetCustomDialer(defaultServerDialer{}))
	}
	if c.creds != "" {
		add(nats.UserCredentials(c.creds))
	}
	if c.nkey != "" {
		option, err := nats.NkeyOptionFromSeed(c.nkey)
		if err != nil {
			return fmt.Errorf("%s %s: %w", c.syntax.Name(config.NKey), c.nkey, err)
		}
		add(option)
	}
	if (c.cert == "") != (c.key == "") {
		return config.Errorf("%s and %s go together", c.syntax.Name(config.TLSCert), c.syntax.Name(config.TLSKey))
	}
	if c.cert != "" {
		add(failsAsTLS(nats.ClientCert(c.cert, c.key)))
	}
	if c.ca != "" {
		add(failsAsTLS(nats.RootCAs(c.ca)))
	}
	if c.tlsFirst {
		add(nats.TLSHandshakeFirst())
	}
	return nil
}

// failsAsTLS marks an option's failure to load its files as a TLS error, so that it gets the right advice.
func failsAsTLS(option nats.Option) nats.Option {
	return func(o *nats.Options) error {
		if err := option(o); err != nil {
			return fmt.Errorf("%w: %w", nats.ErrTLS, err)
		}
		return nil
	}
}

// fileContents matches an NKey's seed, a JWT and a PEM block.
var fileContents = regexp.MustCompile(`\bS[UAO][A-Z2-7]{56}\b|\beyJ[\w-]{20,}\.|-----BEGIN `)

// checkSecrets catches the mistakes that would make a later error quote a secret.
func (c *Config) checkSecrets() error {
	if fileContents.MatchString(c.nkey + " " + c.creds) {
		return config.Errorf("%s and %s take the name of a file, not what is in it", c.syntax.Name(config.NKey), c.syntax.Name(config.Creds))
	}
	if fileContents.MatchString(c.cert + " " + c.key) {
		return config.Errorf("%s and %s take the name of a file, not what is in it", c.syntax.Name(config.TLSCert), c.syntax.Name(config.TLSKey))
	}
	// A password that breaks the URL's syntax would be parsed as a host, a port or another server.
	servers := strings.Split(c.URL, ",")
	for i, server := range servers {
		before, rest, hasScheme := strings.Cut(strings.TrimSpace(server), "://")
		if !hasScheme {
			rest = before
		}
		at := strings.LastIndex(rest, "@")
		if at < 0 {
			continue
		}
		_, err := url.Parse("nats://" + rest[:at] + "@host")
		if err != nil || strings.ContainsAny(rest[:at], "/?#") || !hasScheme && i > 0 && !strings.Contains(servers[i-1], "@") {
			return config.Errorf(`the NATS URL has a password or token with a character such as "/", "," or "%%": percent-encode it, or use NATS_PASSWORD or NATS_TOKEN`)
		}
	}
	return nil
}
