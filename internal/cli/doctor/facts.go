// Package doctor says whether GPUDirect RDMA works on a machine, and what to change if it does not.
//
// [Gather] reads the facts and runs the trials. [Diagnose] depends on nothing but the facts, so saved
// ones give the same report anywhere.
package doctor

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/nvml"
	"github.com/penstock-go/penstock/internal/host/sysfs"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
	"github.com/penstock-go/penstock/rdma"
)

// The format of saved facts, and its limits.
const (
	factsVersion  = 1
	maxFactsBytes = 8 << 20
	maxDevices    = 256 // GPUs, and ports
)

// Facts is all that a diagnosis rests on. It holds addresses of NICs, but no credentials.
type Facts struct {
	Version int    `json:"PenstockDoctorFacts"`
	Note    string `json:",omitempty"` // where the facts come from, if not from a run
	OS      string
	Choice  Choice `json:",omitzero"`
	CUDA    CUDA
	Verbs   Verbs
	Trials  []Trial
	XDP     string // "ok", "denied" or why there is no AF_XDP socket
	Clock   *Clock `json:",omitempty"`
	NATS    NATS
	Peer    *Peer `json:",omitempty"`
	Files   sysfs.Record
}

// Choice is what the user has narrowed the diagnosis to, as for a stream.
type Choice struct {
	Host     bool   `json:",omitempty"` // rings in host memory
	NeedGPU  bool   `json:",omitempty"`
	GPU      *int   `json:",omitempty"`
	Device   string `json:",omitempty"`
	GIDIndex *int   `json:",omitempty"`
}

// CUDA is what NVIDIA's libraries answer.
type CUDA struct {
	Error string `json:",omitempty"`
	Crash string `json:",omitempty"` // how the process that asked ended, if not well
	GPUs  []GPU
	// Driver is the version by NVML, and NVMLError why that and the GPUs' figures are missing.
	Driver    string `json:",omitempty"`
	NVMLError string `json:",omitempty"`
}

// A GPU is one device that CUDA shows.
type GPU struct {
	gpu.Info
	Error       string `json:",omitempty"` // it does not open
	ExportError string `json:",omitempty"` // of a real dma-buf, where the driver says that it can make one
	Managed
}

// Managed is what NVML adds about a GPU.
type Managed struct {
	BAR1           nvml.Usage `json:",omitzero"`
	Link           nvml.Link  `json:",omitzero"`
	Virtualization string     `json:",omitempty"`
}

// Verbs is what libibverbs answers.
type Verbs struct {
	LibraryError string   `json:",omitempty"`
	Error        string   `json:",omitempty"` // why there is no port
	Crash        string   `json:",omitempty"`
	Libraries    []string `json:",omitempty"` // the files of the library and of the providers that it loaded
	Ports        []Port
}

// A Port is one port of a NIC that opens.
type Port struct {
	rdma.PortInfo
	GIDs   []GID
	DMABuf string // "yes", "no" or why that is unknown
}

// A GID is an [rdma.GID] whose JSON is whole.
type GID struct {
	Addr   netip.Addr
	Type   rdma.GIDType
	Index  int
	Netdev string `json:",omitempty"`
}

func (p Port) info() rdma.PortInfo {
	info := p.PortInfo
	info.GIDs = nil
	for _, g := range p.GIDs {
		info.GIDs = append(info.GIDs, rdma.GID(g))
	}
	return info
}

// A Trial is one run of [gpudirect.Try].
type Trial struct {
	GPU   int // -1 for host memory
	Port  string
	Mode  string
	Fault *gpudirect.Fault `json:",omitempty"`
}

// Clock is the kernel's opinion of its real-time clock.
type Clock struct {
	Synchronized bool
	MaxError     time.Duration
}

// NATS is the outcome of connecting.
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

// Load reads facts from [Facts.Encode].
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
		return nil, errors.New("it is over 8 MiB, so it is not from `penstock doctor --save`")
	}
	text = bytes.TrimPrefix(text, []byte("\ufeff"))
	f := new(Facts)
	// A field of another version may not fit, but decoding goes on, and the version is the better complaint.
	err := json.Unmarshal(text, f)
	_, syntax := errors.AsType[*json.SyntaxError](err)
	switch {
	case f.Version == 0 && !syntax:
		return nil, errors.New("it holds no facts: write them with `penstock doctor --save FILE` (--json gives a report, not facts)")
	case f.Version != factsVersion && !syntax:
		return nil, fmt.Errorf("its facts are of version %d, and this penstock reads version %d", f.Version, factsVersion)
	case err != nil:
		return nil, fmt.Errorf("it is not a whole file from `penstock doctor --save`: %w", err)
	case len(f.CUDA.GPUs) > maxDevices || len(f.Verbs.Ports) > maxDevices || len(f.Trials) > 32*maxDevices:
		return nil, fmt.Errorf("it has %d GPUs, %d ports and %d trials: the limit is %d GPUs or ports, and %d trials",
			len(f.CUDA.GPUs), len(f.Verbs.Ports), len(f.Trials), maxDevices, 32*maxDevices)
	}
	return f, nil
}
