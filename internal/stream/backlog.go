package stream

import (
	"fmt"
	"time"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/pipeline"
)

// This file decides how far behind a live stream a consumer may fall.

// freshFor is how long a lossy consumer lets a live stream's frames queue, in all its stages together.
const freshFor = 250 * time.Millisecond

// A consumer that must keep every frame of a live stream gets a ring that covers a stall of recordFor, but of at most
// recordBytes. If the format states no rate, the ring has a quarter of recordBytes.
const (
	recordFor   = 5 * time.Second
	recordBytes = 1 << 30
)

// Frames may be tiny and their side data large, so that limits a ring's depth too. A ring of the default depth has room for
// about defaultSideData bytes of it, or recordSideData if it records. No ring has more than maxSideData.
const (
	defaultSideData = 16 << 20
	recordSideData  = 128 << 20
	maxSideData     = 512 << 20
)

func tooMuchSideData(slots, each int) error {
	return fmt.Errorf("a ring of %d slots, each with %s of metadata and items, is over the limit of %s: use at most %d slots",
		slots, size.String(each), size.String(maxSideData), maxSideData/each)
}

// ringLayout chooses the depth of a ring.
func (s *subscription) ringLayout(offer *control.Offer) (gpuring.Layout, error) {
	config := &s.consumer.config
	layout, err := gpuring.NewLayout(config.Slots, offer.SlotBytes)
	switch {
	case err != nil:
		return layout, err
	case config.Slots*offer.SideDataBytes > maxSideData:
		return layout, tooMuchSideData(config.Slots, offer.SideDataBytes)
	case config.Slots != 0:
		return layout, nil
	case !offer.Live || !config.KeepAll && (s.policy != flow.Lossless || config.Group != ""): // a deep ring would hoard a group's frames
		return gpuring.NewLayout(min(layout.Slots, max(defaultSideData/offer.SideDataBytes, 8)), offer.SlotBytes)
	}
	slots := recordBytes / 4 / layout.Stride
	if rate := offer.Format.Rate; rate.Num > 0 && rate.Den > 0 {
		slots = int(min(recordFor.Seconds()*float64(rate.Num)/float64(rate.Den), float64(recordBytes/layout.Stride)))
	}
	return gpuring.NewLayout(min(max(slots, layout.Slots), gpuring.MaxSlots, recordSideData/offer.SideDataBytes), offer.SlotBytes)
}

// freshness limits the backlog by time, which needs no frame rate and holds for any number of stages. A user who chose
// the ring's depth wants to ride out a stall of that many frames, so those are never stale.
func (s *subscription) freshness(offer *control.Offer) pipeline.Freshness {
	config := &s.consumer.config
	if !offer.Live || s.policy == flow.Lossless || config.KeepAll {
		return pipeline.Freshness{}
	}
	return pipeline.Freshness{Limit: freshFor, Keep: config.Slots}
}
