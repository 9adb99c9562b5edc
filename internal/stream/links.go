package stream

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/penstock-go/penstock/internal/host/openfiles"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/locallink"
	"github.com/penstock-go/penstock/internal/link/rdmalink"
	"github.com/penstock-go/penstock/internal/link/tcplink"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// linkPreference lists the links, best first. A new link is registered here.
var linkPreference = []link.Kind{locallink.Kind, rdmalink.Kind, tcplink.Kind}

func (c *Config) allows(kind link.Kind) bool { return c.Link == "" || c.Link == kind.Name }

// errUnencrypted is why RequireEncrypted rules a link out.
var errUnencrypted = errors.New("encryption is required, and RDMA has none")

func (c *Config) lacksEncryption(kind link.Kind) bool {
	return c.Options.RequireEncrypted && !kind.NoPlaintext
}

// namesNIC reports whether the user chose a NIC, or a way to use one. If that is not possible, it is an error and not a fallback.
func (c *Config) namesNIC() bool { return c.nicChoice() != "" }

// nicChoice says what the user chose, or is "".
func (c *Config) nicChoice() string {
	switch o := &c.Options; {
	case o.Device != "":
		return "a NIC"
	case o.GIDIndex != nil:
		return "a GID index"
	case o.PKey != 0:
		return "a partition key"
	case o.RDMAMode != "":
		return "an RDMA mode"
	}
	return ""
}

// strict reports whether the user has ruled some paths out, so that finding none is ErrNoPath.
func (c *Config) strict() bool {
	return c.Link != "" || c.Options.RequireZeroCopy || c.Options.RequireEncrypted
}

// exhausted reports whether a link failed for want of memory or files. That may pass, so it is no reason to fall back.
func exhausted(err error) bool {
	return errors.Is(err, pipeline.ErrOverBudget) || errors.Is(err, syscall.EMFILE)
}

// reasons collects why each link that was tried cannot be used.
type reasons []string

func (r *reasons) add(kind string, why any) { *r = append(*r, fmt.Sprintf("no %s: %v", kind, why)) }

func concernsLink(reason, kind string) bool { return strings.HasPrefix(reason, "no "+kind+": ") }

// about returns only the reasons that concern the given links.
func (r reasons) about(kinds []link.Kind) reasons {
	return slices.DeleteFunc(r, func(reason string) bool {
		return !slices.ContainsFunc(kinds, func(kind link.Kind) bool { return concernsLink(reason, kind.Name) })
	})
}

func (r reasons) String() string { return strings.Join(r, "; ") }

func (r reasons) err(strict bool) error {
	if strict {
		return fmt.Errorf("%w: %v", ErrNoPath, r)
	}
	return fmt.Errorf("no link works: %v", r)
}

// explainZeroCopy adds to an ErrNoPath why a GPU at each end does not make a compressed stream zero-copy.
func (c *Config) explainZeroCopy(err error, f *pipeline.Format) error {
	if c.Options.RequireZeroCopy && stagekit.IsCompressed(f) && errors.Is(err, ErrNoPath) {
		return fmt.Errorf("%w; compressed video stays in host memory until it is decoded, so only rdma carries it without a copy: "+
			"do not require zero-copy for it", err)
	}
	return err
}

// listen opens every link that the config allows. It also returns, by name, why each of the others is not available.
func (c *Config) listen(source link.Source, o link.Options) (map[string]link.Listener, map[string]string, error) {
	if err := openfiles.CheckRoom(); err != nil {
		return nil, nil, err
	}
	listeners, missing := map[string]link.Listener{}, map[string]string{}
	var why reasons
	for _, kind := range linkPreference {
		if !c.allows(kind) {
			missing[kind.Name] = "it was told to use only " + c.Link
			continue
		}
		o.AwaitPort = o.AwaitPort || len(listeners) > 0 && !c.namesNIC() // a better link keeps the stream alive meanwhile
		l, err := link.Listener(nil), errUnencrypted
		if !c.lacksEncryption(kind) {
			l, err = kind.Listen(source, o)
		}
		if err == nil {
			listeners[kind.Name] = l
			continue
		}
		if exhausted(err) {
			return nil, nil, errors.Join(cmp.Or(openfiles.CheckRoom(), err), closeAll(listeners))
		}
		missing[kind.Name] = err.Error()
		why.add(kind.Name, err)
		if kind.Name == link.RDMA && c.namesNIC() {
			err = why[len(why)-1:].err(true)
			if !c.strict() {
				err = fmt.Errorf("%w; %s was given, so there is no fallback to another link", err, c.nicChoice())
			}
			return nil, nil, errors.Join(err, closeAll(listeners))
		}
		if kind.Name == link.TCP && c.Options.Listen != "" && !o.RequireZeroCopy {
			return nil, nil, errors.Join(err, closeAll(listeners))
		}
	}
	if len(listeners) == 0 {
		return nil, nil, why.err(c.strict())
	}
	return listeners, missing, nil
}

func closeAll(listeners map[string]link.Listener) (err error) {
	for _, l := range listeners {
		err = errors.Join(err, l.Close())
	}
	return err
}

// A fallbackLog logs each reason for a fallback once, however often the slower link is made again.
type fallbackLog struct {
	log  *slog.Logger
	mu   sync.Mutex
	seen map[string]bool
}

func (l *fallbackLog) note(reason string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.seen[reason] {
		return
	}
	if l.seen == nil || len(l.seen) >= 256 { // bounded, because some reasons quote peers
		l.seen = map[string]bool{}
	}
	l.seen[reason] = true
	l.log.Warn("falling back", "reason", reason)
}

// forget notes that a link works, so that the next fallback from it is logged, even for an old reason.
func (l *fallbackLog) forget(kind string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	maps.DeleteFunc(l.seen, func(reason string, _ bool) bool { return concernsLink(reason, kind) })
}

// expectedLoad guesses a stream's bytes a second from its format, so that heavy streams are not given the same NIC.
func expectedLoad(f *pipeline.Format) int64 {
	size, rate := float64(f.Size), 30.0
	if f.Rate.Num > 0 && f.Rate.Den > 0 {
		rate = float64(f.Rate.Num) / float64(f.Rate.Den)
	}
	if stagekit.IsCompressed(f) {
		size /= 32 // few frames come near the size of a slot
	}
	return int64(min(size*rate, 1e15))
}
