package gpudirect

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/rdma"
)

// A Selector holds a ring's choices on this machine, and the reasons why some have failed. It is not safe for concurrent use.
type Selector struct {
	Choices  []Choice
	Unusable Failures        // why each of the other ports cannot be used now
	Seen     []rdma.PortInfo // all the ports, as they were when they were ranked

	info       *gpu.Info // nil for a ring in host memory
	host       func() Host
	onFallback func(reason string)
	skipped    string               // why the ranking lacks a direct mode
	failed     map[[2]string]string // the reasons, by port and mode
}

// NewSelector ranks this machine's ports for a ring in the given memory. It fails if there is no choice, with a link.Outage
// if that is because every port is down, or because the NIC is not there yet or is being reset.
func NewSelector(tree *sysfs.Tree, memory gpu.Memory, o link.Options) (*Selector, error) {
	all, err := rdma.Ports()
	if errors.Is(err, rdma.ErrNICFailed) || errors.Is(err, rdma.ErrNoNIC) && nicMayAppear(tree) {
		return nil, link.Outage{Err: err}
	} else if err != nil {
		return nil, err
	}
	s := &Selector{Seen: all, onFallback: o.OnFallback, failed: map[[2]string]string{}}
	s.host = sync.OnceValue(func() Host { return ReadHost(tree) }) // slow, so it is read only to explain a fallback

	var near *gpu.Info
	if device := memory.Device(); device != nil { // a pinned ring has a GPU too, and prefers a NIC near it
		near = new(device.Info())
	}
	if memory.OnDevice() {
		s.info = near
	}
	ports := ReadPorts(tree, near, all)
	for i := 0; i < len(ports) && o.PKey != 0; i++ {
		ports[i].PKeys = ReadPKeys(ports[i].PortInfo)
	}
	ranking, err := Rank(s.info, ports, o)
	if err != nil { // the NIC that the options name may be in a reset
		return nil, link.Outage{Err: err}
	}
	for _, p := range ranking.Ports {
		if p.Unusable != nil {
			s.Unusable = append(s.Unusable, p.Unusable)
		}
	}
	if len(s.Unusable) == len(ranking.Ports) {
		return nil, link.Outage{Err: s.Unusable}
	}
	switch {
	case s.info == nil:
	case o.RDMAMode == link.Staged:
		s.skipped = "--rdma-mode is staged"
	case GPUObstacles(*s.info) != nil:
		s.skipped = GPUObstacles(*s.info).String()
	case !s.info.DMABuf && Allows(o.RDMAMode, link.DMABuf):
		s.skipped = "no dmabuf: " + s.host().ExportObstacles(*s.info).String()
	}
	if s.Choices = ranking.Choices; s.Choices == nil {
		return nil, fmt.Errorf("--rdma-mode %s is not possible: %s", o.RDMAMode, s.skipped)
	}
	if s.skipped != "" && o.RDMAMode != link.Staged {
		s.onFallback(s.skipped)
	}
	return s, nil
}

// Try calls try to use a port in one mode. If a direct mode fails, it reports that as a fallback, and returns a ModeError.
// With zeroCopy, it refuses to stage.
func (s *Selector) Try(port, mode string, zeroCopy bool, try func() error) error {
	if mode == link.Staged && zeroCopy {
		return fmt.Errorf("%w: %s", link.ErrNotZeroCopy, s.WhyStaged(port))
	}
	err := try()
	if err == nil || !IsDirect(mode) || errors.As(err, new(link.AllocError)) {
		return err
	}
	return s.Failed(port, mode, err)
}

// Failed reports that a direct mode does not work on a port, and returns the reason and the fix as a ModeError.
func (s *Selector) Failed(port, mode string, err error) error {
	reason := "no " + mode + ": " + s.host().Explain(mode, port, GPUName(*s.info), *FaultOf(err)).String()
	s.failed[[2]string{port, mode}] = reason
	s.onFallback(reason)
	return ModeError{reason, err}
}

// WhyStaged says why no direct mode is used on a port.
func (s *Selector) WhyStaged(port string) string {
	reasons := []string{s.skipped}
	for _, mode := range DirectModes {
		reasons = append(reasons, s.failed[[2]string{port, mode}])
	}
	return cmp.Or(strings.Join(slices.DeleteFunc(reasons, func(r string) bool { return r == "" }), "; "), "no direct mode works on "+port)
}

// A ModeError is why a direct mode does not work. It has been reported as a fallback.
type ModeError struct {
	Reason string // with the fix
	Cause  error
}

func (e ModeError) Error() string { return e.Reason }

// Failures is like errors.Join, but prints on one line, and leaves out repeats.
type Failures []error

func (f Failures) Error() string {
	var texts []string
	for _, err := range f {
		if text := strings.ReplaceAll(err.Error(), "\n", "; "); !slices.Contains(texts, text) {
			texts = append(texts, text)
		}
	}
	return strings.Join(texts, "; ")
}

func (f Failures) Unwrap() []error { return f }
