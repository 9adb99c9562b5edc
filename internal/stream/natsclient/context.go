package natsclient

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"strings"

	"github.com/penstock-go/penstock/internal/config"
)

// A savedContext is a file that `nats context save` writes. The natscontext library will not do here: it only
// connects, so flags could not override a context, and it does not expose the token that pins `penstock serve`.
type savedContext struct {
	URL, User, Password, Token, Creds, NKey, Cert, Key, CA string

	TLSFirst bool `json:"tls_first"`

	NSC              string
	SocksProxy       string `json:"socks_proxy"`
	UserJWT          string `json:"user_jwt"`
	WindowsCertStore string `json:"windows_cert_store"`
}

// applyContext fills in what is unset from the named context, if there is one.
func (c *Config) applyContext(name string, getenv func(string) string) error {
	if name == "" {
		return nil
	}
	home, path := getenv("HOME"), name
	if !filepath.IsAbs(path) {
		path = filepath.Join(cmp.Or(getenv("XDG_CONFIG_HOME"), filepath.Join(home, ".config")), "nats", "context", name+".json")
	}
	var saved savedContext
	text, err := os.ReadFile(path)
	if err == nil {
		err = json.Unmarshal(text, &saved)
	}
	if err != nil {
		return config.Errorf("cannot read the NATS context %q: %v: name one that `nats context ls` shows", name, err)
	}
	for field, value := range map[string]string{
		"nsc": saved.NSC, "socks_proxy": saved.SocksProxy, "user_jwt": saved.UserJWT, "windows_cert_store": saved.WindowsCertStore,
	} {
		if value != "" {
			return config.Errorf("the NATS context %q sets %s, which Penstock does not support: use a context without it, or %s and %s",
				name, field, c.syntax.Name(config.NATS), c.syntax.Name(config.Creds))
		}
	}
	expandHome := func(path string) string {
		if rest, ok := strings.CutPrefix(path, "~/"); ok {
			return filepath.Join(home, rest)
		}
		return path
	}
	for setting, value := range map[*string]string{
		&c.URL: saved.URL, &c.user: saved.User, &c.password: saved.Password, &c.token: saved.Token,
		&c.creds: expandHome(os.Expand(saved.Creds, getenv)), &c.nkey: expandHome(saved.NKey),
		&c.cert: expandHome(saved.Cert), &c.key: expandHome(saved.Key), &c.ca: expandHome(saved.CA),
	} {
		*setting = cmp.Or(*setting, value)
	}
	c.tlsFirst = c.tlsFirst || saved.TLSFirst
	return nil
}
