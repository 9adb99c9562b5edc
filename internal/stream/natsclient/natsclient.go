// Package natsclient connects to NATS, in one way for the commands, Go programs and the C library.
package natsclient

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/nats-io/nats.go"
)

// A Config says how to reach NATS.
type Config struct {
	URL, User, Password, Token, Creds, NKey, Cert, Key, CA string

	Context  string // of the nats tool, by name or absolute path
	TLSFirst bool
	// Receiving says that this client sends no frames, so that without a token or password it may use a
	// default server of any user's.
	Receiving bool
	// TakeOver, if set, is called before each attempt to reconnect to a server that a producer embedded. It must not
	// use the connection, and may be called once more after that is closed.
	TakeOver func()
}

// A Setting is one field of a Config, with its flag and its variable.
type Setting struct {
	Value                *string
	Flag, Variable, Help string
	Secret               bool // the flag's value, or for a URL its user part, must not be shown
}

// A ArgumentError is an error in the settings themselves.
type ArgumentError string

func (m ArgumentError) Error() string { return string(m) }

// Settings lists the settings that are text. They are spelled as the nats tool's.
func (c *Config) Settings() []Setting {
	return []Setting{
		{&c.URL, "nats", "NATS_URL", "NATS server `URL`s, separated by commas; by default " + nats.DefaultURL, true},
		{&c.User, "user", "NATS_USER", "NATS user `NAME`, or without a password a token", true},
		{&c.Password, "password", "NATS_PASSWORD", "NATS `PASSWORD`; prefer the variable", true},
		{&c.Token, "token", "NATS_TOKEN", "NATS `TOKEN`; prefer the variable", true},
		{&c.Creds, "creds", "NATS_CREDS", "NATS credentials `FILE`", false},
		{&c.NKey, "nkey", "NATS_NKEY", "NATS nkey seed `FILE`", false},
		{&c.Cert, "tlscert", "NATS_CERT", "TLS certificate `FILE` for NATS", false},
		{&c.Key, "tlskey", "NATS_KEY", "TLS private key `FILE` for NATS", false},
		{&c.CA, "tlsca", "NATS_CA", "TLS certificate authority `FILE` for NATS", false},
		{&c.Context, "context", "NATS_CONTEXT", "take the other NATS settings from the nats tool's context of this `NAME`", false},
	}
}

// Options fills in what is unset from the environment, then from any context, and returns the options for [Config.Dial].
func (c *Config) Options(name string, getenv func(string) string, log *slog.Logger) ([]nats.Option, error) {
	for _, s := range c.Settings() {
		*s.Value = cmp.Or(*s.Value, getenv(s.Variable))
	}
	if err := c.applyContext(getenv); err != nil {
		return nil, err
	}
	if err := c.checkSecrets(); err != nil {
		return nil, err
	}
	if c.Password == "" {
		c.Token = cmp.Or(c.Token, c.User) // as for the nats tool, a user without a password may be a token
	}
	outages := &outageHandler{log: log, receiving: c.Receiving, takeOver: c.TakeOver}
	options := append(outages.options(),
		nats.Name(name), nats.MaxReconnects(-1), nats.IgnoreAuthErrorAbort(),
		nats.ReconnectWait(250*time.Millisecond), nats.ReconnectJitter(100*time.Millisecond, 250*time.Millisecond),
		nats.PingInterval(5*time.Second), nats.FlusherTimeout(5*time.Second),
	)
	if c.URL == "" && (!c.Receiving || c.Token+c.Password != "") {
		options = append(options, nats.SetCustomDialer(defaultServerDialer{}))
	}
	if c.User != "" {
		options = append(options, nats.UserInfo(c.User, c.Password))
	}
	if c.Token != "" {
		options = append(options, nats.Token(c.Token))
	}
	if c.Creds != "" {
		options = append(options, nats.UserCredentials(c.Creds))
	}
	if c.NKey != "" {
		option, err := nats.NkeyOptionFromSeed(c.NKey)
		if err != nil {
			return nil, fmt.Errorf("--nkey %s: %w", c.NKey, err)
		}
		options = append(options, option)
	}
	if (c.Cert == "") != (c.Key == "") {
		return nil, ArgumentError("--tlscert and --tlskey go together")
	}
	if c.Cert != "" {
		options = append(options, nats.ClientCert(c.Cert, c.Key))
	}
	if c.CA != "" {
		options = append(options, nats.RootCAs(c.CA))
	}
	if c.TLSFirst {
		options = append(options, nats.TLSHandshakeFirst())
	}
	return options, nil
}

// checkSecrets catches the mistakes for which another error would quote a secret.
func (c *Config) checkSecrets() error {
	if seed.MatchString(c.NKey + " " + c.Creds) {
		return ArgumentError("--nkey and --creds take the name of a file, not what is in it")
	}
	// A password that breaks the URL's syntax would be taken for a host, a port or another server.
	servers := strings.Split(c.URL, ",")
	for i, server := range servers {
		before, rest, schemed := strings.Cut(strings.TrimSpace(server), "://")
		if !schemed {
			rest = before
		}
		at := strings.LastIndex(rest, "@")
		if at < 0 {
			continue
		}
		_, err := url.Parse("nats://" + rest[:at] + "@host")
		if err != nil || strings.ContainsAny(rest[:at], "/?#") || !schemed && i > 0 && !strings.Contains(servers[i-1], "@") {
			return ArgumentError(`the NATS URL has a password or token with a character such as "/", "," or "%": percent-encode it, or use NATS_PASSWORD or NATS_TOKEN`)
		}
	}
	return nil
}

var seed = regexp.MustCompile(`\bS[UAO][A-Z2-7]{56}\b`)

// Address returns the servers' URLs, or the default one.
func (c *Config) Address() string { return cmp.Or(c.URL, nats.DefaultURL) }

// InVariables rewrites an error's advice for a program that has no flags.
func (c *Config) InVariables(err error) error {
	text := err.Error()
	for _, s := range c.Settings() {
		text = strings.ReplaceAll(text, "--"+s.Flag, s.Variable)
	}
	return errors.New(text)
}
