package control

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/penstock-go/penstock/pipeline"
)

// A format's attributes, such as a SigMF recording's annotations, can be larger than a NATS message. The offer then omits them,
// and the consumer fetches their JSON in pages.
const (
	maxInlineAttrs = 16 << 10
	maxAttrsJSON   = 6*pipeline.MaxAttrBytes + 1<<20 // a JSON escape takes six bytes
	pageTimeout    = 5 * time.Second
)

// A Describe requests the producer's offer. If it has an epoch and a format number, it requests a page of that format's
// attributes instead.
type Describe struct {
	Header
	// Rejoining requests the ring's first format instead of its newest, because frames in that format may be waiting.
	Rejoining    bool   `json:"rejoining,omitempty"`
	FormatNumber uint32 `json:"format_number,omitempty"`
	AttrsFrom    int    `json:"attrs_from,omitempty"`
}

// An AttrsPage answers a Describe that has an epoch.
type AttrsPage struct {
	Header
	Data []byte `json:"data"`
}

// DetachAttrs prepares a format for an offer over NATS. If attrs, the JSON of its attributes, is too large, it removes them and
// returns their size.
func (s Stream) DetachAttrs(f pipeline.Format, attrs []byte) (sent pipeline.Format, attrsBytes int) {
	if len(attrs) <= min(maxInlineAttrs, s.MaxPayload()/4) {
		return f, 0
	}
	f.Attrs = nil
	return f, len(attrs)
}

// Page returns the part of attrs that starts at from, and fits in one message after base64 encoding.
func (s Stream) Page(attrs []byte, from int) []byte {
	rest := attrs[min(max(from, 0), len(attrs)):]
	return rest[:min(len(rest), s.MaxPayload()/2, 32<<10)] // a leaf node may allow more than its hub
}

// FetchAttrs fetches the attributes that DetachAttrs removed from an offer.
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
		if err := s.RequestWithRetry(ctx, pageTimeout, time.Second, VerbDescribe, &Describe{Header: Header{Epoch: o.Epoch}, FormatNumber: o.FormatNumber, AttrsFrom: len(attrs)}, &page); err != nil {
			return err
		}
		if len(page.Data) == 0 {
			break
		}
		attrs = append(attrs, page.Data...)
	}
	if err := json.Unmarshal(attrs, &o.Format.Attrs); err != nil {
		return fmt.Errorf("cannot decode the attributes of the producer's format: %s", Printable(err.Error(), 200))
	}
	return nil
}
