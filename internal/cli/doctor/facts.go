// Package doctor finds out whether GPUDirect RDMA works on a machine, and what to change if it does not.
//
// [Gather] collects the [Facts] (gather.go). It calls the vendors' libraries (libraries.go) in child processes (child.go), and
// runs a trial, which is a connection from a port to itself, for each mode. [Diagnose] turns the facts into a [Report] (diagnose.go, verdict.go,
// report.go). It reads nothing else, so saved facts give the same report on any machine. peer.go and serve.go are the two ends
// of a test between hosts, peer_step.go runs its streams, and streams.go tabulates them. bug_report.go writes both hosts'
// reports as one file. The rules that streams also follow are in package gpudirect.
//
// # Adding a check
//
//  1. Write a method on diagnosis in the check_*.go file of its section, and call it from that file's first method.
//     A new section also needs a row in sections, in diagnose.go.
//  2. Read /sys and /proc only through d.tree, which records what is read. For any other input, add a field to [Facts] and set
//     it in [Gather]. The field is zero in files that were saved before it existed.
//  3. Report the result with d.ok, or with d.add and a fix.
//  4. Add a case to TestFaults, and the check's id to docs/reference/doctor.md.
package doctor

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/nvdec"
	"github.com/penstock-go/penstock/internal/driver/nvml"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/rdma"
)

// The format of saved facts, and its limits.
const (
	factsVersion  = 1
	maxFactsBytes = 8 << 20
	maxDevices    = 256 // the limit for GPUs, and for ports
)

// Facts is the whole input of a diagnosis. It holds the addresses of NICs, but no credentials. Its JSON form is what `doctor
// --save` writes, so the keys of it and of the types in it must not change.
type Facts struct {
	Version  int    `json:"PenstockDoctorFacts"`
	Note     string `json:",omitempty"` // where the facts came from, if they were not saved by doctor
	Release  string `json:",omitempty"` // of Penstock
	Host     string `json:",omitempty"`
	OS       string
	Choice   Choice `json:",omitzero"`
	CUDA     CUDA
	Verbs    Verbs
	Decoders *Decoders `json:",omitempty"`
	Trials   []Trial
	XDP      string // "ok", "denied" or why there is no AF_XDP socket
	Clock    *Clock `json:",omitempty"`
	NATS     NATS
	Peer     *Peer `json:",omitempty"`
	Files    sysfs.Record
}

// Choice holds the flags that limit a diagnosis to some GPUs or ports. They mean the same as for a stream.
type Choice struct {
	Host         bool   `json:",omitempty"` // rings in host memory
	NeedGPU      bool   `json:",omitempty"`
	GPU          *int   `json:",omitempty"`
	Device       string `json:",omitempty"`
	GIDIndex     *int   `json:",omitempty"`
	RDMAMode     string `json:",omitempty"`
	PKey         int    `json:",omitempty"`
	ServiceLevel int    `json:",omitempty"`
}

func (c Choice) options() link.Options {
	return link.Options{Device: c.Device, GIDIndex: c.GIDIndex, RDMAMode: c.RDMAMode, PKey: c.PKey, ServiceLevel: c.ServiceLevel}
}

// CUDA holds the answers of NVIDIA's libraries.
type CUDA struct {
	Error string `json:",omitempty"`
	Crash string `json:",omitempty"` // how the child process failed, if it did
	GPUs  []GPU
	// Driver is the version that NVML reports. NVMLError says why that or what NVML gives about a GPU is missing.
	Driver    string `json:",omitempty"`
	NVMLError string `json:",omitempty"`
}

// A GPU is one device that CUDA lists.
type GPU struct {
	gpu.Info
	Error       string `json:",omitempty"` // why the GPU cannot be opened
	ExportError string `json:",omitempty"` // why exporting a dma-buf failed, although the driver claims to support that
	// NVML gives these.
	BAR1           nvml.Usage `json:",omitzero"`
	Link           nvml.Link  `json:",omitzero"`
	Virtualization string     `json:",omitempty"`
}

// Decoders holds the answers of the video decoders' libraries. Those after a crash are missing.
type Decoders struct {
	Crash  string `json:",omitempty"`
	FFmpeg Library
	GPUs   []GPUDecoders `json:",omitempty"`
}

// A Library has a version, or else the reason that it cannot be used.
type Library struct {
	Version string `json:",omitempty"`
	Error   string `json:",omitempty"`
}

// GPUDecoders says what one GPU can decode.
type GPUDecoders struct {
	Index      int
	Kinds      []VideoKind `json:",omitempty"` // those that NVDEC decodes
	NVDECError string      `json:",omitempty"`
	NVJPEG     Library
}

// A VideoKind is a codec with a depth and a chroma format.
type VideoKind struct {
	Name string
	nvdec.Limits
}

// Verbs holds the answers of libibverbs.
type Verbs struct {
	LibraryError string   `json:",omitempty"`
	Error        string   `json:",omitempty"` // why there is no port
	Crash        string   `json:",omitempty"`
	Libraries    []string `json:",omitempty"` // the files of the library and of the providers that it loaded
	Ports        []Port
}

// A Port is one port of a NIC that can be opened.
type Port struct {
	rdma.PortInfo
	GIDs   []GID
	PKeys  []rdma.PKey `json:",omitempty"`
	DMABuf string      // whether the driver supports dma-buf: "yes", "no" or the error from asking
}

// A GID is an [rdma.GID] with all its fields in the JSON.
type GID struct {
	Addr   netip.Addr
	Type   rdma.GIDType
	Index  int
	Netdev string `json:",omitempty"`
}

// info returns what package gpudirect needs to know about a ring's memory. A nil GPU means host memory.
func (g *GPU) info() *gpu.Info {
	if g == nil {
		return nil
	}
	return &g.Info
}

func (p Port) info() rdma.PortInfo {
	info := p.PortInfo
	info.GIDs = nil
	for _, g := range p.GIDs {
		info.GIDs = append(info.GIDs, rdma.GID(g))
	}
	return info
}

// A Trial is one run of rdmalink.Try.
type Trial struct {
	GPU   int // -1 for host memory
	Port  string
	Mode  string
	Fault *gpudirect.Fault `json:",omitempty"`
}

// Clock is the kernel's estimate of the accuracy of its real-time clock.
type Clock struct {
	Synchronized bool
	MaxError     time.Duration
}

// NATS is the result of connecting to the NATS server.
type NATS struct {
	Error     string        `json:",omitempty"`
	Default   bool          `json:",omitempty"` // no URL was given
	Server    string        `json:",omitempty"` // HOST:PORT
	Version   string        `json:",omitempty"`
	RoundTrip time.Duration `json:",omitempty"`
}

// Encode returns the facts as a file's contents.
func (f *Facts) Encode() ([]byte, error) {
	text, err := json.MarshalIndent(f, "", "  ")
	return append(text, '\n'), err
}

// Load reads a file that holds the output of [Facts.Encode] or [Facts.BugReport].
func Load(path string) (*Facts, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxFactsBytes+1))
	if err != nil {
		return nil, err
	}
	f, err := parse(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return f, nil
}

func parse(text []byte) (*Facts, error) {
	if len(text) > maxFactsBytes {
		return nil, errors.New("the file is over 8 MiB, so `penstock doctor --save` did not write it")
	}
	f := new(Facts)
	// Unmarshal continues past a field of the wrong type. A wrong version explains that better, so it is reported first.
	err := json.Unmarshal(factsIn(stagekit.DecodeText(text)), f)
	_, syntax := errors.AsType[*json.SyntaxError](err)
	switch {
	case f.Version == 0 && !syntax:
		return nil, errors.New("the file holds no facts: write them with `penstock doctor --save FILE` (--json gives a report, not facts)")
	case f.Version != factsVersion && !syntax:
		return nil, fmt.Errorf("the file has format version %d, but this penstock reads only version %d", f.Version, factsVersion)
	case err != nil:
		return nil, fmt.Errorf("the file is truncated, or `penstock doctor --save` did not write it: %w", err)
	}
	if err := f.checkSize(); err != nil {
		return nil, err
	}
	return f, nil
}

func (f *Facts) checkSize() error {
	if len(f.CUDA.GPUs) > maxDevices || len(f.Verbs.Ports) > maxDevices || len(f.Trials) > 32*maxDevices {
		return fmt.Errorf("the file has %d GPUs, %d ports and %d trials: the limit is %d GPUs or ports, and %d trials",
			len(f.CUDA.GPUs), len(f.Verbs.Ports), len(f.Trials), maxDevices, 32*maxDevices)
	}
	if f.Peer != nil && f.Peer.Facts != nil {
		return f.Peer.Facts.checkSize()
	}
	return nil
}
