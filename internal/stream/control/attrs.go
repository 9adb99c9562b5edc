package control

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/penstock-go/penstock/pipeline"
)

// A format's attributes can be larger than a NATS message, as with a SigMF recording's annotations. An offer
// then leaves them out, and a consumer fetches their JSON a page at a time.
const (
	maxInlineAttrs = 16 << 10
	maxAttrsJSON   = 6*pipeline.MaxAttrBytes + 1<<20 // an escape takes six bytes
	pageTimeout    = 5 * time.Second
)

// A Describe asks for the offer or, with that offer's epoch and format number, for a page of its attributes.
type Describe struct {
	Header
	// Rejoining asks for the ring's first format in place of its newest, as frames in that one may be waiting.
	Rejoining    bool   `json:"rejoining,omitempty"`
	FormatNumber uint32 `json:"format_number,omitempty"`
	AttrsFrom    int    `json:"attrs_from,omitempty"`
}

// An AttrsPage answers a Describe that has an epoch.
type AttrsPage struct {
	Header
	Data []byte `json:"data"`
}

// Detach returns a format as an offer carries it over NATS, and the size of the attributes if it leaves them out.
func (s Stream) Detach(f pipeline.Format, attrs []byte) (sent pipeline.Format, attrsBytes int) {
	if len(attrs) <= min(maxInlineAttrs, s.MaxPayload()/4) {
		return f, 0
	}
	f.Attrs = nil
	return f, len(attrs)
}

// Page returns as much of the attributes, from an offset on, as fits one message in base 64.
func (s Stream) Page(attrs []byte, from int) []byte {
	rest := attrs[min(max(from, 0), len(attrs)):]
	return rest[:min(len(rest), s.MaxPayload()/2, 32<<10)] // a leaf node may allow more than its hub
}

// FetchAttrs gives an offer the attributes that it left out.
func (s Stream) FetchAttrs(ctx context.Context, o *Offer) error {
	if o.AttrsBytes == 0 {
		return nil
	}
	if o.AttrsBytes < 0 || o.AttrsBytes > maxAttrsJSON {
		return fmt.Errorf("the producer's format has %d bytes of attributes: the limit is %d", o.AttrsBytes, maxAttrsJSON)
	}
	var attrs []byte
	for len(attrs) < o.AttrsBytes {
		var page AttrsPage
		if err := s.Repeat(ctx, pageTimeout, time.Second, VerbDescribe, &Describe{Header: Header{Epoch: o.Epoch}, FormatNumber: o.FormatNumber, AttrsFrom: len(attrs)}, &page); err != nil {
			return err
		}
		if len(page.Data) == 0 {
			break
		}
		attrs = append(attrs, page.Data...)
	}
	if err := json.Unmarshal(attrs, &o.Format.Attrs); err != nil {
		return fmt.Errorf("the attributes of the producer's format: %s", Printable(err.Error(), 200))
	}
	return nil
}
