package stream

import (
	"fmt"
	"time"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/base/size"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link/locallink"
	"github.com/penstock-go/penstock/internal/link/tcplink"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/pipeline"
)

// This file decides what a consumer takes by default: how far behind a live stream it may fall, and how many sockets.

// freshFor is how long a lossy consumer lets a live stream's frames queue, in all its stages together.
// With key frames, where one drop costs many, the drop policy lets them queue for chainFreshFor. That covers a camera's
// bursts and the start of a decoder.
const (
	freshFor      = 250 * time.Millisecond
	chainFreshFor = time.Second
)

// A ring for a format with key frames holds chainFreshFor of them, and at least chainSlots. A member of a group must take in
// a key frame and all that depend on it before the next member can start, so it gets groupSlots. Either shrinks to
// what the memory budget can spare, within limits.
const (
	chainSlots = 32
	groupSlots = 256

	leastChainBytes, mostChainBytes = 16 << 20, 256 << 20
)

// A consumer that must keep every frame of a live stream gets a ring that covers a stall of recordFor, but of at most
// recordBytes. If the format states no rate, the ring has a quarter of recordBytes. It shrinks to what the memory budget can spare.
const (
	recordFor   = 5 * time.Second
	recordBytes = 1 << 30
)

// Frames may be tiny and their side data large, so that limits a ring's depth too. A ring of the default depth has room for
// about as much of it as of frames, or for recordSideData if it records. No ring has more than maxSideData.
const (
	recordSideData = 128 << 20
	maxSideData    = 512 << 20
)

func tooMuchSideData(slots, each int) error {
	return fmt.Errorf("a ring of %d slots, each with %s of metadata and items, is over the limit of %s: use at most %d slots",
		slots, size.String(each), size.String(maxSideData), maxSideData/each)
}

// ringLayout chooses the depth of a ring.
func (s *subscription) ringLayout(offer *control.Offer, memory gpu.Memory) (gpuring.Layout, error) {
	c, config := s.consumer, &s.consumer.config
	layout, err := gpuring.NewLayout(config.Slots, offer.SlotBytes)
	switch {
	case err != nil:
		return layout, err
	case config.Slots*offer.SideDataBytes > maxSideData:
		return layout, tooMuchSideData(config.Slots, offer.SideDataBytes)
	case config.Slots != 0:
		return layout, nil
	}
	least := c.env.DefaultSlots(max(offer.SlotBytes, offer.SideDataBytes), offer.Format.Rate)
	if offer.Format.KeyFrames {
		room := min(max(c.env.SpareMemory(memory), leastChainBytes), mostChainBytes)
		least = max(least, min(s.chainSlots(offer), room/max(layout.Stride, offer.SideDataBytes)))
	}
	if offer.Slots > least && s.keepsUpWithGPU(offer) {
		least = max(least, min(offer.Slots, c.env.FullSpeedSlots(memory, max(offer.SlotBytes, offer.SideDataBytes))))
	}
	if !offer.Live || !config.KeepAll && (s.policy != flow.Lossless || config.Group != "") { // a deep ring would hoard a group's frames
		return gpuring.NewLayout(least, offer.SlotBytes)
	}
	slots := recordBytes / 4 / layout.Stride
	if rate := offer.Format.Rate; rate.Num > 0 && rate.Den > 0 {
		slots = int(min(recordFor.Seconds()*float64(rate.Num)/float64(rate.Den), float64(recordBytes/layout.Stride)))
	}
	sideData := min(recordSideData, c.env.SpareMemory(gpu.Host))
	slots = min(max(slots, layout.Slots), gpuring.MaxSlots, sideData/offer.SideDataBytes, c.env.SpareMemory(memory)/layout.Stride)
	return gpuring.NewLayout(max(slots, least), offer.SlotBytes)
}

// keepsUpWithGPU reports whether the ring should be as deep as the producer's, which is deeper than usual if its GPU copies
// frames as fast as they are taken. A lossy consumer's frames would only grow older, and a group's would be hoarded.
func (s *subscription) keepsUpWithGPU(offer *control.Offer) bool {
	config := &s.consumer.config
	local := s.clock.isOwn() && config.allows(locallink.Kind) && offer.Links[locallink.Kind.Name] != nil
	return local && offer.FullSpeed && offer.GPU != "" && s.policy == flow.Lossless && config.Group == ""
}

func (s *subscription) chainSlots(offer *control.Offer) int {
	if c := s.consumer; c.config.Group != "" && !c.feed.whole() {
		return groupSlots
	}
	if rate := offer.Format.Rate; rate.Num > 0 && rate.Den > 0 {
		return max(int(min(chainFreshFor.Seconds()*float64(rate.Num)/float64(rate.Den), groupSlots)), chainSlots)
	}
	return chainSlots
}

// socketRate is the bytes in a second that one encrypted socket carries with time to spare.
const socketRate = 500e6

// feedConnections chooses the number of a feed's tcp data sockets, or a compressed stream's. Any other stream alone spreads
// each frame over a dozen, but the feeds keep the cores busy together, and each socket takes a file, a goroutine and staging buffers.
func feedConnections(offer *control.Offer) int {
	most := tcplink.DefaultConnections(offer.SlotBytes)
	if rate := offer.Format.Rate; offer.Live && rate.Num > 0 && rate.Den > 0 {
		return int(min(1+float64(offer.SlotBytes)*float64(rate.Num)/float64(rate.Den)/socketRate, float64(most)))
	}
	return min(2, most)
}

// freshness limits the backlog by time, which needs no frame rate and holds for any number of stages. A user who chose
// the ring's depth wants to ride out a stall of that many frames, so those are never stale.
func (s *subscription) freshness(offer *control.Offer) pipeline.Freshness {
	config := &s.consumer.config
	switch chains := offer.Format.KeyFrames; {
	case chains && s.policy == flow.Latest:
		return pipeline.Freshness{Limit: freshFor}
	case !offer.Live || s.policy == flow.Lossless || config.KeepAll:
		return pipeline.Freshness{}
	case chains:
		return pipeline.Freshness{Limit: chainFreshFor, Keep: config.Slots}
	}
	return pipeline.Freshness{Limit: freshFor, Keep: config.Slots}
}
