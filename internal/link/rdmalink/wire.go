package rdmalink

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"unicode"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/host/pci"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/rdma"
)

// Limits on the messages from a peer.
const (
	maxOfferedPorts = 64
	maxOfferedGIDs  = 32 // of one port
	maxChunks       = 16 // notifications for one frame
	maxName         = 80
	maxWhy          = 2000
	nonceSize       = 32
)

// An offer lists the producer's ports, best first.
type offer struct {
	Ports []offeredPort `json:"ports"`
	// Unusable says why other ports are left out, if they may come back. There may then be none.
	Unusable string `json:"unusable,omitempty"`
	Load     int64  `json:"load"` // that the connection will add: see loadTable
	ZeroCopy bool   `json:"require_zero_copy,omitempty"`
}

type offeredPort struct {
	Name     string       `json:"name"`
	GIDs     []rdma.GID   `json:"gids"`
	Distance pci.Distance `json:"distance,omitempty"`
	Emulated bool         `json:"emulated,omitempty"`
	Load     int64        `json:"load,omitempty"`
	// Modes are those that are not known to fail, best first. There is at least one.
	Modes []offeredMode `json:"modes"`
}

// An offeredMode is a gpudirect.Choice of its port.
type offeredMode struct {
	Mode string `json:"mode"`
	Rank int    `json:"rank"`
}

// endpoints are one end's queue pairs.
type endpoints struct {
	Control rdma.Endpoint `json:"control"`
	Data    rdma.Endpoint `json:"data"`
}

// A request is the consumer's side of a join.
type request struct {
	Port string   `json:"port"` // the producer's port, from its offer
	GID  rdma.GID `json:"gid"`  // one of that port's GIDs
	endpoints
	Mode    string      `json:"mode"`
	Ring    rdma.Remote `json:"ring"`
	Records rdma.Remote `json:"records"`
	// Chunk, if not 0, asks for a notification after every Chunk bytes of a frame, as well as at its end.
	Chunk int `json:"chunk,omitempty"`
	// AtLeast is the worst mode that the producer may use. Avoid lists its modes that have failed a probe on this port.
	AtLeast  string   `json:"at_least"`
	Avoid    []string `json:"avoid,omitempty"`
	ZeroCopy bool     `json:"require_zero_copy,omitempty"`
}

// A reply is the producer's answer to a request.
type reply struct {
	endpoints
	Mode  string `json:"mode"`
	Why   string `json:"why,omitempty"` // why the producer is staged, if it is
	Nonce []byte `json:"nonce"`         // the seed of the probe's bytes
}

// modes lists the modes that a peer may name, best first.
var modes = []string{link.Host, link.DMABuf, link.PeerMem, link.Staged}

func malformed(format string, args ...any) error {
	return fmt.Errorf("%w: %s", flow.ErrProtocol, fmt.Sprintf(format, args...))
}

func parseOffer(text json.RawMessage) (o offer, err error) {
	if err := json.Unmarshal(text, &o); err != nil {
		return o, malformed("its rdma offer: %s", printable(err.Error(), maxWhy))
	}
	o.Unusable, o.Load = printable(o.Unusable, maxWhy), min(max(o.Load, 1), maxLoad)
	if len(o.Ports) == 0 && o.Unusable == "" || len(o.Ports) > maxOfferedPorts {
		return o, malformed("it offers %d ports, not from 1 to %d", len(o.Ports), maxOfferedPorts)
	}
	for _, p := range o.Ports {
		if p.Name != printable(p.Name, maxName) || len(p.GIDs) > maxOfferedGIDs || p.Distance < 0 || p.Distance > pci.SYS {
			return o, malformed("it offers port %.80q with %d GIDs at distance %d", p.Name, len(p.GIDs), int(p.Distance))
		}
		if len(p.Modes) == 0 || len(p.Modes) > len(modes) || slices.ContainsFunc(p.Modes, func(m offeredMode) bool { return !slices.Contains(modes, m.Mode) }) {
			return o, malformed("it offers port %s with no mode, too many or an unknown one", p.Name)
		}
		for _, g := range p.GIDs {
			if !g.Addr.IsValid() || g.Addr.Zone() != "" || !slices.Contains([]rdma.GIDType{rdma.InfiniBand, rdma.RoCEv1, rdma.RoCEv2}, g.Type) {
				return o, malformed("it offers the GID %.80q of type %.20q", g.Addr, g.Type)
			}
		}
	}
	return o, nil
}

// parseRequest validates everything except the endpoints, which package rdma validates.
func parseRequest(text json.RawMessage, ring gpuring.Layout, sideDataSize int) (r request, err error) {
	if err := json.Unmarshal(text, &r); err != nil {
		return r, malformed("its rdma join: %s", printable(err.Error(), maxWhy))
	}
	switch {
	case !slices.Contains(modes, r.Mode) || !slices.Contains(modes, r.AtLeast):
		return r, malformed("it names the modes %.20q and %.20q, of which one is unknown", r.Mode, r.AtLeast)
	case r.Ring.Size < link.RingBytes(ring) || r.Records.Size < recordBytes(ring, sideDataSize):
		return r, malformed("it exposes %d bytes of ring and %d of records, too few for %d slots", r.Ring.Size, r.Records.Size, ring.Slots)
	case r.Chunk < 0 || r.Chunk > gpuring.MaxSlotSize || chunks(ring.SlotSize, r.Chunk) > maxChunks:
		return r, malformed("it asks for chunks of %d bytes; a frame may have at most %d", r.Chunk, maxChunks)
	}
	return r, nil
}

func (r *reply) check() error {
	if !slices.Contains(modes, r.Mode) || len(r.Nonce) != nonceSize {
		return malformed("its rdma reply has the mode %.20q and a nonce of %d bytes", r.Mode, len(r.Nonce))
	}
	r.Why = printable(r.Why, maxWhy)
	return nil
}

// printable truncates a peer's text, and replaces the characters that are unsafe for a terminal.
func printable(text string, limit int) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, text[:min(len(text), limit)])
}

// recordBytes is the size of the consumer's array of records, one for each slot. The first probe write goes there too, so it
// must fit.
func recordBytes(ring gpuring.Layout, sideDataSize int) int {
	return max(ring.Slots*link.RecordSize(sideDataSize), link.ProbeSize)
}

// chunks returns the number of notifications for a frame.
func chunks(length, chunk int) int {
	if chunk == 0 || length == 0 {
		return 1
	}
	return (length-1)/chunk + 1
}

// probeBytes expands a nonce into the bytes of the probe write.
func probeBytes(nonce []byte) []byte {
	b := make([]byte, link.ProbeSize)
	_, _ = rand.NewChaCha8([nonceSize]byte(nonce)).Read(b) // it cannot fail
	return b
}
