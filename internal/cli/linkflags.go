package cli

import (
	"fmt"
	"log/slog"
	"strconv"
	"strings"

	"github.com/spf13/pflag"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/link/tcplink"
	"github.com/penstock-go/penstock/stages"
)

// linkFlags choose where a ring lives, and the path to or from it.
type linkFlags struct {
	flags                      *pflag.FlagSet
	memory, link               string
	require                    []string
	card                       string
	slots, gidIndex            int
	trafficClass, tcpConnCount int
	busyPoll, plaintext        bool
}

func (f *linkFlags) register(fs *pflag.FlagSet) {
	f.flags = fs
	fs.StringVar(&f.memory, "memory", "auto", "`WHERE` the ring lives: auto, host or gpu[:N]")
	fs.IntVar(&f.slots, "slots", 0, "the ring's depth, `N` up to 4096; by default it suits the frame size")
	fs.StringVar(&f.link, "link", "auto", "the `LINK`: auto, local, rdma or tcp; one that is named is used, or the run fails")
	fs.StringSliceVar(&f.require, "require", nil, "fail unless the path is `WHAT`: zero-copy (no CPU or staging buffer touches the payload), or encrypted (TLS on loopback too, and no rdma)")
	fs.BoolVar(&f.plaintext, "plaintext", false, "no TLS on the tcp link, if the other end has this flag too")
	fs.StringVar(&f.card, "device", "", "the RDMA NIC, `NAME[:PORT]`; by default the reachable one nearest to the GPU")
	fs.IntVar(&f.gidIndex, "gid-index", 0, "use entry `N` of the NIC's GID table; by default the best that the peer matches")
	fs.IntVar(&f.trafficClass, "traffic-class", 0, "the RDMA traffic class, `N` = DSCP×4 + ECN")
	fs.IntVar(&f.tcpConnCount, "connections", 0, "spread the tcp link over `N` sockets; by default it suits the frame size and cores")
	fs.BoolVar(&f.busyPoll, "busy-poll", false, "spend a core on waiting for the rdma or local link, for lower latency")
}

// options checks the flags, and turns them into a stream's options.
func (f *linkFlags) options() (options []stages.Option, err error) {
	switch name := strings.ToLower(f.link); name {
	case "auto":
	case "local", "rdma", "tcp":
		options = append(options, stages.OverLink(name))
	default:
		return nil, usageError("--link %s: choose auto, local, rdma or tcp", f.link)
	}
	for _, requirement := range f.require {
		switch strings.ToLower(requirement) {
		case "zero-copy":
			options = append(options, stages.RequireZeroCopy())
		case "encrypted":
			if f.plaintext {
				return nil, usageError("--plaintext cannot go with --require encrypted: leave one out")
			}
			options = append(options, stages.RequireEncrypted())
		default:
			return nil, usageError("--require %s: choose zero-copy or encrypted", requirement)
		}
	}
	if f.plaintext {
		options = append(options, stages.Plaintext())
	}
	for _, n := range []struct {
		flag               string
		value, least, most int
		option             func(int) stages.Option
	}{
		{"slots", f.slots, 1, gpuring.MaxSlots, nil},
		{"gid-index", f.gidIndex, 0, 65535, stages.GIDIndex},
		{"traffic-class", f.trafficClass, 0, 255, stages.TrafficClass},
		{"connections", f.tcpConnCount, 1, tcplink.MaxConnections, stages.Connections},
	} {
		if !f.flags.Changed(n.flag) {
			continue
		}
		if n.value < n.least || n.value > n.most {
			return nil, usageError("--%s %d: it must be from %d to %d", n.flag, n.value, n.least, n.most)
		}
		if n.option != nil {
			options = append(options, n.option(n.value))
		}
	}
	if f.card != "" {
		options = append(options, stages.Card(f.card))
	}
	if f.busyPoll {
		options = append(options, stages.BusyPoll())
	}
	return options, nil
}

// device opens the GPU that --memory names. It returns nil for host memory.
func (f *linkFlags) device(log *slog.Logger) (*gpu.Device, error) {
	switch kind, number, numbered := strings.Cut(strings.ToLower(f.memory), ":"); {
	case kind == "host" && !numbered:
		return nil, nil
	case kind == "auto" && !numbered:
		d, err := gpu.Open(0)
		if err != nil {
			log.Info("the ring is in host memory", "reason", err.Error())
		}
		return d, nil
	case kind == "gpu":
		index, err := strconv.Atoi(number)
		if numbered && (err != nil || index < 0) {
			break
		}
		d, err := gpu.Open(index)
		if err != nil {
			return nil, &failure{exitUnmet, fmt.Errorf("--memory %s: %w", f.memory, err)}
		}
		return d, nil
	}
	return nil, usageError("--memory %s: choose auto, host, gpu or gpu:N", f.memory)
}
