package control

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/pipeline"
)

// A format can be larger than a NATS message, as one with a SigMF recording's annotations is. The offer then omits it, and the
// consumer fetches its JSON in pages.
const (
	maxInlineFormat = 16 << 10
	maxFormatJSON   = 6*pipeline.MaxAttrBytes + 1<<20 // a JSON escape takes six bytes
	pageTimeout     = 5 * time.Second
)

// A Describe requests the producer's offer. If it has an epoch and a format number, it requests a page of that format instead.
type Describe struct {
	Header
	// Rejoining requests the ring's first format instead of its newest, because frames in that format may be waiting.
	Rejoining bool `json:"rejoining,omitempty"`
	// Reserve says that the consumer is about to join, perhaps by rdma.
	Reserve      bool   `json:"reserve,omitempty"`
	FormatNumber uint32 `json:"format_number,omitempty"`
	FormatFrom   int    `json:"format_from,omitempty"`
}

// A FormatPage answers a Describe that has an epoch.
type FormatPage struct {
	Header
	Data []byte `json:"data"`
}

// DetachFormat prepares an offer for NATS. If its format is too large, it leaves only the format's size.
func (s Stream) DetachFormat(o *Offer) {
	if n := len(o.FormatJSON); n > min(maxInlineFormat, s.MaxPayload()/4) {
		o.FormatJSON, o.FormatBytes = nil, n
	}
}

// Page returns the part of a format's JSON that starts at from, and fits in one message after base64 encoding.
func (s Stream) Page(format []byte, from int) []byte {
	rest := format[min(max(from, 0), len(format)):]
	return rest[:min(len(rest), s.MaxPayload()/2, 32<<10)] // a leaf node may allow more than its hub
}

// FetchFormat sets an offer's Format, and checks it against the offer's ring. It first fetches what DetachFormat removed.
func (s Stream) FetchFormat(ctx context.Context, o *Offer) (err error) {
	if o.FormatBytes < 0 || o.FormatBytes > maxFormatJSON {
		return fmt.Errorf("%w: a format of %d bytes, where the limit is %d", flow.ErrProtocol, o.FormatBytes, maxFormatJSON)
	}
	for len(o.FormatJSON) < o.FormatBytes {
		var page FormatPage
		request := &Describe{Header: Header{Epoch: o.Epoch}, FormatNumber: o.FormatNumber, FormatFrom: len(o.FormatJSON)}
		if err := s.RequestWithRetry(ctx, pageTimeout, time.Second, VerbDescribe, request, &page); err != nil {
			return err
		}
		if len(page.Data) == 0 {
			break
		}
		o.FormatJSON = append(o.FormatJSON, page.Data...)
	}
	if o.SideDataBytes > pipeline.MaxSideData {
		return fmt.Errorf("%w: it offers frames with %d bytes of metadata and items, where the limit is %d", flow.ErrProtocol, o.SideDataBytes, pipeline.MaxSideData)
	}
	o.Format, err = DecodeFormat(o.FormatJSON, o.SlotBytes, o.SideDataBytes)
	o.FormatJSON = nil
	return err
}

// DecodeFormat decodes and completes a peer's format, which must fit a ring with the given room for each frame.
func DecodeFormat(text []byte, slotBytes, sideDataBytes int) (pipeline.Format, error) {
	f, err := unmarshalFormat(text)
	if err == nil {
		f, err = f.Complete()
	}
	switch {
	case err != nil:
	case f.Size > slotBytes:
		err = fmt.Errorf("frames of %d bytes do not fit slots of %d", f.Size, slotBytes)
	case f.SideDataSize() > sideDataBytes:
		err = fmt.Errorf("it declares %d bytes of part lengths, metadata and items, but the ring has room for %d", f.SideDataSize(), sideDataBytes)
	default:
		return f, nil
	}
	return f, fmt.Errorf("%w: a bad format: %s", flow.ErrProtocol, Printable(err.Error(), 200))
}

// unmarshalFormat decodes parts into arrays, whose excess elements package json skips. In a slice, each "{}," from a peer would
// take some hundreds of bytes.
func unmarshalFormat(text []byte) (pipeline.Format, error) {
	var wire struct {
		pipeline.Format
		Parts [pipeline.MaxParts + 1]*struct {
			pipeline.Format
			Parts [1]*struct{} `json:"parts"`
		} `json:"parts"`
	}
	if err := json.Unmarshal(text, &wire); err != nil {
		return pipeline.Format{}, err
	}
	f := wire.Format
	for i, part := range wire.Parts {
		switch {
		case part == nil:
		case i == pipeline.MaxParts:
			return f, fmt.Errorf("more than %d parts", pipeline.MaxParts)
		case part.Parts[0] != nil:
			return f, errors.New("a part has parts of its own")
		default:
			f.Parts = append(f.Parts, part.Format)
		}
	}
	return f, nil
}
