package rdmalink

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/flow"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/link/gpudirect"
)

// TrialBytes is the size of a trial's frame: enough to span many packets, and many pages of BAR1.
const TrialBytes = 1 << 20

// trialSideData is too long to be sent inline, so that a trial needs every buffer that a stream may.
const trialSideData = 2 * maxCopied

// Try runs a trial of one port in one mode. It connects the port to itself, with the code of a stream and a ring in the
// given memory at each end, sends a frame of random bytes, and checks them. So what fails a stream fails the trial too.
func Try(ctx context.Context, memory gpu.Memory, port, mode string, o link.Options) (err error) {
	o.Device, o.RDMAMode, o.OnFallback = port, mode, func(string) {} // the error has the reason
	layout, err := gpuring.NewLayout(1, TrialBytes)
	if err != nil {
		return err
	}
	t := &trial{arrived: make(chan struct{}, 1), broken: make(chan error, 2)}
	defer func() {
		if failed, ok := errors.AsType[gpudirect.ModeError](err); ok {
			err = failed.Cause // the caller explains it
		}
		err = cmp.Or(err, t.close())
	}()
	for _, ring := range []*link.Ring{&t.from, &t.to} {
		*ring = link.Ring{Layout: layout, SideData: link.NewArena(1, trialSideData)}
		if ring.Buffer, err = memory.Alloc(link.RingBytes(layout)); err != nil {
			return err
		}
	}
	if err := t.connect(ctx, o); err != nil {
		return err
	}
	return t.sendFrame(ctx)
}

// A trial is both ends of a connection, and the events of both.
type trial struct {
	from, to link.Ring
	listener link.Listener
	sender   link.Sender
	receiver link.Receiver

	established chan error // the result of the sender's Establish
	arrived     chan struct{}
	broken      chan error
}

func (t *trial) Message([]byte)          {}
func (t *trial) Sent(int)                {}
func (t *trial) Arrived([]link.Transfer) { t.arrived <- struct{}{} }
func (t *trial) Broken(err error)        { t.broken <- err }

func (t *trial) connect(ctx context.Context, o link.Options) (err error) {
	if t.listener, err = listen(link.Source{Buffer: t.from.Buffer, Slots: 1, SlotSize: TrialBytes, SideDataSize: trialSideData}, o); err != nil {
		return err
	}
	offer, err := json.Marshal(t.listener.Offer())
	if err != nil {
		return err
	}
	if t.receiver, _, err = dial(ctx, offer, t.join, t.to, o); err != nil {
		return err
	}
	established := t.established
	t.established = nil
	if err := <-established; err != nil {
		return err
	}
	t.sender.Start(t)
	t.receiver.Start(t)
	return nil
}

// join implements link.Join.
func (t *trial) join(ctx context.Context, request, reply any) error {
	text, err := json.Marshal(request)
	if err = cmp.Or(err, t.closeSender()); err != nil {
		return err
	}
	sender, answer, err := t.listener.Accept(text, t.to.Layout)
	if err != nil {
		return err
	}
	established := make(chan error, 1)
	t.sender, t.established = sender, established
	go func() { established <- sender.Establish(ctx) }()
	if text, err = json.Marshal(answer); err != nil {
		return err
	}
	return json.Unmarshal(text, reply)
}

func (t *trial) sendFrame(ctx context.Context) error {
	sent, got := gpu.WrapBytes(make([]byte, TrialBytes)).Span(), gpu.WrapBytes(make([]byte, TrialBytes)).Span()
	rand.Read(sent.Bytes())
	frame := link.Transfer{
		Data: t.from.Slot(0, TrialBytes), SideData: t.from.SideData.Slot(0, trialSideData),
		Descriptor: flow.Descriptor{Length: TrialBytes, SideDataLength: trialSideData},
	}
	if err := cmp.Or(gpu.Copy(frame.Data, sent), t.receiver.Grant([]int{0})); err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { t.sender.Close() })() // only that ends a Write
	if err := t.sender.Write([]link.Transfer{frame}); err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	select {
	case <-t.arrived:
	case err := <-t.broken:
		return fmt.Errorf("%w: a frame failed after the first small writes: %w", gpudirect.ErrProbe, err)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if err := gpu.Copy(got, t.to.Slot(0, TrialBytes)); err != nil {
		return err
	}
	if !bytes.Equal(got.Bytes(), sent.Bytes()) {
		return fmt.Errorf("%w: a frame arrived with the wrong bytes", gpudirect.ErrProbe)
	}
	return nil
}

func (t *trial) closeSender() (err error) {
	if t.sender != nil {
		err = t.sender.Close()
	}
	if t.established != nil {
		<-t.established
		t.established = nil
	}
	return err
}

func (t *trial) close() error {
	err := t.closeSender()
	if t.receiver != nil {
		err = errors.Join(err, t.receiver.Close())
	}
	if t.listener != nil {
		err = errors.Join(err, t.listener.Close())
	}
	if err != nil { // the NIC may still use the rings, so they must not be freed
		return err
	}
	return errors.Join(release(nil, t.from.Buffer), release(nil, t.to.Buffer))
}
