package natsclient

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
)

// A savedContext is a file that `nats context save` writes. The library for these, natscontext, can only connect
// with one: it cannot let flags override it, nor give the token with which to pin `penstock serve`.
type savedContext struct {
	URL, User, Password, Token, Creds, NKey, Cert, Key, CA string

	TLSFirst bool `json:"tls_first"`

	NSC              string
	SocksProxy       string `json:"socks_proxy"`
	UserJWT          string `json:"user_jwt"`
	WindowsCertStore string `json:"windows_cert_store"`
}

// applyContext fills in what is unset from the named context, if there is one.
func (c *Config) applyContext(getenv func(string) string) error {
	if c.Context == "" {
		return nil
	}
	home, path := getenv("HOME"), c.Context
	if !filepath.IsAbs(path) {
		path = filepath.Join(cmp.Or(getenv("XDG_CONFIG_HOME"), filepath.Join(home, ".config")), "nats", "context", c.Context+".json")
	}
	var saved savedContext
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &saved)
	}
	if err != nil {
		return ArgumentError(fmt.Sprintf("cannot read the NATS context %q: %v: name one that `nats context ls` shows", c.Context, err))
	}
	for field, value := range map[string]string{
		"nsc": saved.NSC, "socks_proxy": saved.SocksProxy, "user_jwt": saved.UserJWT, "windows_cert_store": saved.WindowsCertStore,
	} {
		if value != "" {
			return ArgumentError(fmt.Sprintf("the NATS context %q sets %s, which Penstock does not support: use a context without it, or --nats and --creds", c.Context, field))
		}
	}
	file := func(path string) string {
		if rest, ok := strings.CutPrefix(path, "~/"); ok {
			return filepath.Join(home, rest)
		}
		return path
	}
	for setting, value := range map[*string]string{
		&c.URL: saved.URL, &c.User: saved.User, &c.Password: saved.Password, &c.Token: saved.Token,
		&c.Creds: file(os.Expand(saved.Creds, getenv)), &c.NKey: file(saved.NKey),
		&c.Cert: file(saved.Cert), &c.Key: file(saved.Key), &c.CA: file(saved.CA),
	} {
		*setting = cmp.Or(*setting, value)
	}
	c.TLSFirst = c.TLSFirst || saved.TLSFirst
	return nil
}
