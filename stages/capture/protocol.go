package capture

import (
	"context"
	"net/netip"

	"github.com/penstock-go/penstock/pipeline"
)

const nameDCA, nameVITA, nameRTP = "dca1000", "vita49", "rtp"

// A sender identifies the sensor that a packet came from.
type sender struct {
	address netip.Addr
	port    uint16 // the destination port, because the source port may change when the sensor restarts
	id      uint32 // the VITA 49 stream id, or the RTP SSRC
}

// A dataPacket is a parsed packet that carries samples.
type dataPacket struct {
	sender   sender
	payload  []byte
	arrived  int64  // in Unix nanoseconds
	checksum uint32 // distinguishes a duplicate from a different packet with the same number; never 0

	// Set by the sequencer.
	seq       int64   // the packet's number in its series, which does not wrap
	pos       int64   // the position of its first byte, counted from the start of frame 0
	discardAs outcome // how a pending packet is counted if it is discarded

	// Set by the protocol.
	counter     int64          // the packet number on the wire, which may wrap
	offset      int64          // the position on the wire: in the recording for DCA1000, in the frame for RTP
	length      int64          // how many bytes the samples take in a frame
	stamp       timestamp      // VITA 49 and RTP
	bits        int            // VITA 49: the bits in each of I and Q
	flags       pipeline.Flags // VITA 49: from the trailer and the context
	jumpChecked bool           // VITA 49: the packet has been deferred once, and must not be deferred again
	marker      bool           // RTP: the packet is the last of its field or frame
}

// A protocol parses and places one kind of packet. See [sequencer] for the meaning of "series".
type protocol interface {
	// prepare checks the settings before each pass over the input. It sets run.format if no packet is needed for that.
	prepare(ctx context.Context) error
	// parse fills in p and returns hasSamples. For any other packet it returns the final outcome.
	parse(data []byte, p *dataPacket) outcome
	// distance returns how far p lies after ref. It reports false if the two cannot belong to the same series.
	distance(ref, p *dataPacket) (packets, bytes int64, ok bool)
	// calibrate takes from the first packets of a series whatever distance needs, such as the sample period.
	calibrate(packets []dataPacket)
	// begin starts a series whose earliest packet is p. It sets p.seq, p.pos and run.format, and returns the lowest
	// seq to expect.
	begin(p *dataPacket) (firstSeq int64, err error)
	// place writes the packet's samples into frames.
	place(p *dataPacket) outcome
	// checkFile returns any error that shows only when a whole file has been read.
	checkFile() error
	// hint suggests a fix when packets arrive but produce no frame.
	hint() string
}
