package linktest

import (
	"errors"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/link"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// TakesUnfinished reports whether the sender takes a frame of n bytes that the GPU is still writing.
func (p *Pair) TakesUnfinished(n int) bool {
	eager, ok := p.Sender.(link.EagerSender)
	return ok && eager.Eager(n, true)
}

// testUnfinished alternates frames that are written only after a delay on the GPU with batches of finished ones.
func testUnfinished(t *testing.T, s Setup) {
	const size = 70000
	s.Consumer.BusyPoll = true // so that it takes a frame as soon as it can
	s.Producer.BusyPoll = s.Lend
	p := Connected(t, s.withSideData(100), 3, size)
	if !p.TakesUnfinished(size) {
		t.Skip("this link takes only finished frames")
	}
	p.CheckOnArrival(t)
	device := s.From.Device()
	writer, delay, payload := cudatest.Stream(t, device), cudatest.Delay(t, device), cudatest.Alloc(t, device.Memory(), size)
	for n := uint64(0); n < 9; n += 3 {
		testenv.NoError(t, p.Receiver.Grant([]int{0, 1, 2}))
		first, rest := p.Fill(t, 0, 0, n, size), []link.Transfer{p.Fill(t, 1, 1, n+1, size), p.Fill(t, 2, 2, n+2, size)}
		testenv.NoError(t, gpu.Copy(payload, first.Data))
		cudatest.Write(t, first.Data, make([]byte, size))
		delay(writer)
		testenv.NoError(t, writer.Copy(first.Data, payload))
		first.Ready = writer.Record()
		testenv.NoError(t, p.Sender.Write([]link.Transfer{first}))
		testenv.NoError(t, p.Sender.Write(rest)) // these are copied sooner, but must not make the first count as posted
		p.ProducerSide.Await(t, "the frames to be sent", func(s Seen) bool { return s.Sent == int(n)+3 })
		p.ConsumerSide.Await(t, "the frames to arrive", func(s Seen) bool { return s.Count == int(n)+3 })
	}
}

// testFault makes the GPU fail before it has copied a frame: while a kernel writes it, if the link takes it that early.
func testFault(t *testing.T, s Setup, toGPU bool) {
	mock := cudatest.Install(t)
	if s.From, s.To = mock.Device(t).Memory(), gpu.Host; toGPU {
		s.To = s.From
	}
	s.Consumer.BusyPoll, s.Producer.BusyPoll = true, s.Lend
	p := Connected(t, s, 2, 64)
	testenv.NoError(t, p.Receiver.Grant([]int{0}))
	transfer, writer := p.Fill(t, 0, 0, 1, 64), cudatest.Stream(t, s.From.Device())
	resume := cudatest.Hold(t, writer)
	if p.TakesUnfinished(64) {
		transfer.Ready = writer.Record()
	} else {
		mock.Fail(cudatest.IllegalAddress)
	}
	err := p.Sender.Write([]link.Transfer{transfer})
	mock.Fail(cudatest.IllegalAddress)
	resume()
	if err == nil {
		err = p.ProducerSide.Await(t, "the fault", func(s Seen) bool { return len(s.Broken) > 0 }).Broken[0]
	}
	testenv.NoError(t, p.Sender.Close())
	seen := p.ConsumerSide.Await(t, "the end", func(s Seen) bool { return len(s.Broken) > 0 })
	if sent := p.ProducerSide.Seen().Sent; !errors.Is(err, gpu.ErrFault) || seen.Count+sent > 0 {
		t.Errorf("the link reports %v, with %d frames sent and %d arrived", err, sent, seen.Count)
	}
}
