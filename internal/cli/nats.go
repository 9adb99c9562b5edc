package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"os"
	"regexp"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats-server/v2/server"
	"github.com/nats-io/nats.go"
	"github.com/spf13/pflag"

	"github.com/penstock-go/penstock/internal/natsd"
)

// natsFlags says how to reach NATS. The flags and their variables are spelled as the nats tool's.
type natsFlags struct {
	url, user, password, token, creds, nkey, cert, key, ca string
	tlsFirst, ignoreEnvironment                            bool
}

type natsSetting struct {
	value                *string
	flag, variable, help string
}

func (f *natsFlags) settings() []natsSetting {
	return []natsSetting{
		{&f.url, "nats", "NATS_URL", "NATS server `URL`s, separated by commas; by default " + nats.DefaultURL},
		{&f.user, "user", "NATS_USER", "NATS user `NAME`"},
		{&f.password, "password", "NATS_PASSWORD", "NATS `PASSWORD`"},
		{&f.token, "token", "NATS_TOKEN", "NATS `TOKEN`"},
		{&f.creds, "creds", "NATS_CREDS", "NATS credentials `FILE`"},
		{&f.nkey, "nkey", "NATS_NKEY", "NATS nkey seed `FILE`"},
		{&f.cert, "tlscert", "NATS_CERT", "TLS certificate `FILE` for NATS"},
		{&f.key, "tlskey", "NATS_KEY", "TLS private key `FILE` for NATS"},
		{&f.ca, "tlsca", "NATS_CA", "TLS certificate authority `FILE` for NATS"},
	}
}

// register leaves the variables out of the defaults, or --help would print secrets.
func (f *natsFlags) register(fs *pflag.FlagSet) {
	for _, s := range f.settings() {
		fs.StringVar(s.value, s.flag, "", s.help+" ($"+s.variable+")")
	}
	fs.BoolVar(&f.tlsFirst, "tlsfirst", false, "start TLS before NATS's greeting")
}

func (f *natsFlags) options(name string, log *slog.Logger) ([]nats.Option, error) {
	for _, s := range f.settings() {
		if !f.ignoreEnvironment {
			*s.value = cmp.Or(*s.value, os.Getenv(s.variable))
		}
	}
	if err := f.checkSecrets(); err != nil {
		return nil, err
	}
	var lastComplaint atomic.Pointer[string]
	options := []nats.Option{
		nats.Name(name), nats.MaxReconnects(-1), nats.IgnoreAuthErrorAbort(), nats.NoCallbacksAfterClientClose(),
		nats.ReconnectWait(250 * time.Millisecond), nats.ReconnectJitter(100*time.Millisecond, 250*time.Millisecond),
		nats.PingInterval(5 * time.Second), nats.FlusherTimeout(5 * time.Second),
		nats.DisconnectErrHandler(func(*nats.Conn, error) {
			log.Warn("NATS is away: frames keep flowing, but nobody can join until it is back")
		}),
		nats.ReconnectHandler(func(*nats.Conn) { log.Info("NATS is back") }),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) {
			text := err.Error()
			if last := lastComplaint.Swap(&text); last == nil || *last != text {
				log.Warn("NATS complains", "error", text)
			}
		}),
	}
	if f.user != "" {
		options = append(options, nats.UserInfo(f.user, f.password))
	}
	if f.token != "" {
		options = append(options, nats.Token(f.token))
	}
	if f.creds != "" {
		options = append(options, nats.UserCredentials(f.creds))
	}
	if f.nkey != "" {
		option, err := nats.NkeyOptionFromSeed(f.nkey)
		if err != nil {
			return nil, fmt.Errorf("--nkey %s: %w", f.nkey, err)
		}
		options = append(options, option)
	}
	if (f.cert == "") != (f.key == "") {
		return nil, usageError("--tlscert and --tlskey go together")
	}
	if f.cert != "" {
		options = append(options, nats.ClientCert(f.cert, f.key))
	}
	if f.ca != "" {
		options = append(options, nats.RootCAs(f.ca))
	}
	if f.tlsFirst {
		options = append(options, nats.TLSHandshakeFirst())
	}
	return options, nil
}

// checkSecrets catches the mistakes for which another error would quote a secret.
func (f *natsFlags) checkSecrets() error {
	if seed.MatchString(f.nkey + " " + f.creds) {
		return usageError("--nkey and --creds take the name of a file, not what is in it")
	}
	// A password that breaks the URL's syntax would be taken for a host, a port or another server.
	servers := strings.Split(f.url, ",")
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
			return usageError(`the NATS URL has a password or token with a character such as "/", "," or "%%": percent-encode it, or use NATS_PASSWORD or NATS_TOKEN`)
		}
	}
	return nil
}

var seed = regexp.MustCompile(`\bS[UAO][A-Z2-7]{56}\b`)

// An absence says what to do if no URL was given, and there is no server at the default one.
type absence int

const (
	embedServer absence = iota
	awaitServer         // which a producer on this host may be about to embed
)

const awaitServerFor = 30 * time.Second

// connect returns a connection, and the function that closes it and any embedded server.
func (f *natsFlags) connect(ctx context.Context, name string, absent absence, patience time.Duration, log *slog.Logger) (*nats.Conn, func(), error) {
	options, err := f.options(name, log)
	if err != nil {
		return nil, nil, err
	}
	url, stop := cmp.Or(f.url, nats.DefaultURL), func() {}
	nc, err := dialNATS(url, options)
	if f.url == "" && errors.Is(err, nats.ErrNoServers) {
		if absent == embedServer {
			if s, err := natsd.Start(&server.Options{Host: "127.0.0.1", Port: nats.DefaultPort}); err == nil {
				log.Info("no NATS server was running, so this process embeds one, for this host only", "url", url)
				stop = s.Shutdown
			} // else another producer has just done so
		} else {
			log.Info("no NATS server yet: waiting for a producer on this host to start one", "url", url)
		}
		deadline := time.Now().Add(cmp.Or(patience, awaitServerFor))
		for errors.Is(err, nats.ErrNoServers) && ctx.Err() == nil && time.Now().Before(deadline) {
			if nc, err = dialNATS(url, options); err != nil {
				time.Sleep(100 * time.Millisecond)
			}
		}
	}
	if err != nil {
		stop()
		return nil, nil, connectError(url, err)
	}
	return nc, func() { nc.Close(); stop() }, nil
}

// dialNATS connects, with three tries if the server is slow: a crowd of clients may be starting at once.
func dialNATS(urls string, options []nats.Option) (nc *nats.Conn, err error) {
	for range 3 {
		if nc, err = nats.Connect(urls, options...); !errors.Is(err, os.ErrDeadlineExceeded) {
			break
		}
	}
	return nc, err
}

func connectError(urls string, err error) error {
	advice := "start one with `penstock serve`, or name the right one with --nats"
	if errors.Is(err, nats.ErrAuthorization) || strings.Contains(strings.ToLower(err.Error()), "authorization") {
		advice = "check the token, password, --creds or --nkey"
	} else if strings.Contains(err.Error(), "tls") || strings.Contains(err.Error(), "x509") {
		advice = "check --tlsca, --tlscert and --tlskey"
	}
	text := fmt.Sprintf("cannot connect to NATS at %s: %v: %s", urls, err, advice)
	for _, secret := range userInfo.FindAllStringSubmatch(urls, -1) { // a URL that does not parse is quoted whole
		text = strings.ReplaceAll(text, secret[1]+"@", "…@")
	}
	return errors.New(text)
}

var userInfo = regexp.MustCompile(`(?:^|,)\s*(?:\w+://)?([^,]+)@`)
