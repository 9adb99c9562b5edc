package config

import (
	"slices"
	"time"

	"github.com/nats-io/nats.go"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/tcplink"
	"github.com/penstock-go/penstock/internal/stream/control"
)

// The groups of options that the front ends offer, in the order of --help. The package comment, in config.go, lists
// the steps to add an option.
var (
	PathOptions     = []*Option{Slots, Link, Require, Plaintext, Device, GIDIndex, TrafficClass, ServiceLevel, PKey, RDMAMode, Connections, BusyPoll}
	ProducerOptions = []*Option{Wait, Listen, Advertise, Grace}
	ConsumerOptions = []*Option{Policy, Group, Follow, SharedRing}
	NATSOptions     = []*Option{NATS, User, Password, Token, Creds, NKey, TLSCert, TLSKey, TLSCA, Context, TLSFirst}
)

// The options of both ends of a stream.
var (
	Slots = &Option{Name: "slots", Go: "stages.Slots", Parser: Between(1, gpuring.MaxSlots), ZeroIsDefault: true,
		Help: "give the ring `N` slots, up to 4096; the default depends on the frame size"}
	Link = &Option{Name: "link", Go: "stages.OverLink", Choices: []string{"auto", link.Local, link.RDMA, link.TCP}, ZeroIsDefault: true,
		Help: "use only this `LINK`, or fail: local, rdma or tcp; the default, auto, tries them in that order"}
	Require = &Option{Name: "require", Choices: []string{"zero-copy", "encrypted"}, List: true,
		Help: "fail unless the path is `WHAT`: zero-copy (no CPU or staging buffer touches the payload) or encrypted (TLS even on loopback, and no rdma)"}
	Plaintext = &Option{Name: "plaintext", Go: "stages.Plaintext", Switch: true,
		Help: "turn off TLS on the tcp link; both ends must have this flag"}
	Device = &Option{Name: "device", Go: "stages.Card",
		Help: "use the RDMA NIC `NAME[:PORT]`; by default the fastest, and then the nearest to the GPU, that can reach the peer"}
	GIDIndex = &Option{Name: "gid-index", Go: "stages.GIDIndex", Parser: Between(0, 65535),
		Help: "use entry `N` of the NIC's GID table; by default the best entry that matches the peer's"}
	TrafficClass = &Option{Name: "traffic-class", Go: "stages.TrafficClass", Parser: Between(0, 255),
		Help: "the RDMA traffic class, `N` = DSCP×4 + ECN"}
	ServiceLevel = &Option{Name: "service-level", Go: "stages.ServiceLevel", Parser: Between(0, 15),
		Help: "the RDMA service level `N`: up to 15 on InfiniBand, and up to 7 on Ethernet, where some NICs take the priority from it"}
	PKey = &Option{Name: "pkey", Go: "stages.PKey", Parser: parsePKey, ZeroIsDefault: true,
		Help: "use the InfiniBand partition with this `KEY`, such as 0x8001; by default the first of which the port is a full member"}
	RDMAMode = &Option{Name: "rdma-mode", Go: "stages.RDMAMode", Choices: []string{"auto", link.Direct, link.DMABuf, link.PeerMem, link.Staged}, ZeroIsDefault: true,
		Help: "let the NIC reach a GPU ring only in this `MODE`: dmabuf, peermem, direct (either of those) or staged; the default, auto, tries them in that order"}
	Connections = &Option{Name: "connections", Go: "stages.Connections", Parser: Between(1, tcplink.MaxConnections), ZeroIsDefault: true,
		Help: "spread the tcp link over `N` sockets; the default depends on the frame size and the number of cores"}
	BusyPoll = &Option{Name: "busy-poll", Go: "stages.BusyPoll", Switch: true,
		Help: "poll the rdma or local link without sleeping, which lowers latency and takes a whole core"}
	MemoryBudget = &Option{Name: "memory-budget", Go: "pipeline.WithMemoryBudget", Parser: parseSize, ZeroIsDefault: true,
		Help: "refuse a stream whose rings would take the process over `SIZE`, such as 8GiB, on a GPU or on the host; by default half of that memory"}
	Timeout = &Option{Name: "timeout", Go: "stages.Timeout", Parser: Between[time.Duration](0, NoLimit),
		Help: "fail after this `TIME` without a peer, such as 30s"}
	Frames = &Option{Name: "frames", Go: "stages.Frames", Parser: Between[uint64](1, NoLimit), ZeroIsDefault: true,
		Help: "stop after `N` frames"}
)

// The options of a producer.
var (
	Wait = &Option{Name: "wait", Go: "stages.WaitFor", Parser: Between(0, flow.MaxMembers),
		Help: "hold back the first frame until `N` consumers have joined; by default 1, or 0 for a live input"}
	Listen = &Option{Name: "listen", Go: "stages.Listen",
		Help: "the `HOST[:PORT]` on which the tcp link listens; by default the local address that reaches NATS"}
	Advertise = &Option{Name: "advertise", Go: "stages.Advertise",
		Help: "the `HOST[:PORT]` that consumers dial, if that differs from --listen"}
	Grace = &Option{Name: "grace", Go: "stages.Grace", Parser: Between(control.MinGrace, control.MaxGrace),
		Help: "treat a peer as lost after it has been silent for this `TIME`; by default " + flow.DefaultGrace.String()}
)

// The options of a consumer.
var (
	Policy = &Option{Name: "policy", Choices: []string{string(flow.Lossless), string(flow.Drop), string(flow.Latest)},
		Help: "the `POLICY` when this consumer falls behind: lossless, drop or latest; by default drop for a live input, else lossless"}
	Group = &Option{Name: "group", Go: "stages.Group", Parser: parseGroup, ZeroIsDefault: true,
		Help: "share the stream's frames with the other consumers in group `NAME`"}
	Follow = &Option{Name: "follow", Go: "stages.Follow", Switch: true,
		Help: "when the producer ends, wait for the next one"}
	SharedRing = &Option{Name: "shared-ring", Go: "stages.SharedRing", Switch: true,
		Help: "on the producer's host, read its own slots, with no copy; each frame that is held keeps one of them"}
	GPU = &Option{Name: "gpu", Go: "stages.OnGPU", Parser: Between(0, NoLimit)} // the commands have --memory instead
)

// The options for connecting to NATS, named as in the nats command-line tool.
var (
	NATS     = &Option{Name: "nats", Variable: "NATS_URL", Secret: true, Help: "NATS server `URL`s, separated by commas; by default " + nats.DefaultURL}
	User     = &Option{Name: "user", Variable: "NATS_USER", Secret: true, Help: "NATS user `NAME`; without a password it is also tried as a token"}
	Password = &Option{Name: "password", Variable: "NATS_PASSWORD", Secret: true, Help: "NATS `PASSWORD`; the variable is safer"}
	Token    = &Option{Name: "token", Variable: "NATS_TOKEN", Secret: true, Help: "NATS `TOKEN`; the variable is safer"}
	Creds    = &Option{Name: "creds", Variable: "NATS_CREDS", Help: "NATS credentials `FILE`"}
	NKey     = &Option{Name: "nkey", Variable: "NATS_NKEY", Help: "NATS nkey seed `FILE`"}
	TLSCert  = &Option{Name: "tlscert", Variable: "NATS_CERT", Help: "TLS certificate `FILE` for NATS"}
	TLSKey   = &Option{Name: "tlskey", Variable: "NATS_KEY", Help: "TLS private key `FILE` for NATS"}
	TLSCA    = &Option{Name: "tlsca", Variable: "NATS_CA", Help: "TLS certificate authority `FILE` for NATS"}
	Context  = &Option{Name: "context", Variable: "NATS_CONTEXT", Help: "read the other NATS settings from the nats tool's context `NAME`"}
	TLSFirst = &Option{Name: "tlsfirst", Go: "nats.TLSHandshakeFirst", Switch: true, Help: "do the TLS handshake before the NATS server's greeting"}
)

func parseGroup(_ Syntax, name string) (any, error) { return name, control.CheckName("group", name) }

// Check reports options that contradict each other.
func (v Values) Check() error {
	return CheckEncryption(v.Syntax, Get[bool](v, Plaintext), slices.Contains(All[string](v, Require), "encrypted"))
}

// CheckEncryption refuses to both turn encryption off and require it.
func CheckEncryption(s Syntax, plaintext, required bool) error {
	if !plaintext || !required {
		return nil
	}
	requirement := map[Syntax]string{Go: "stages.RequireEncrypted", Flags: "--require encrypted", Keywords: "require=encrypted"}[s]
	return Errorf("%s cannot go with %s: leave one out", s.Name(Plaintext), requirement)
}
