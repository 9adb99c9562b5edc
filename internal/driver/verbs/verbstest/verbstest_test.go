package verbstest

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/internal/driver/verbs"
	"github.com/penstock-go/penstock/internal/host/hostmem"
	"github.com/penstock-go/penstock/internal/test/testenv"
)

// These tests make, at the driver's level, the mistakes that package rdma cannot express.

// A loopback is two connected queue pairs of depth 2 in one domain, and a page that both may use.
type loopback struct {
	*Fabric
	t          *testing.T
	device     verbs.Device
	pd         verbs.PD
	cq         verbs.CQ
	a, b       verbs.QP
	page       uint64
	lkey, rkey uint32
}

func (r *loopback) closeAtEnd(c interface{ Close() error }) {
	r.t.Cleanup(func() {
		if err := c.Close(); err != nil {
			r.t.Error(err)
		}
	})
}

func newLoopback(t *testing.T, cqSize int) *loopback {
	r := &loopback{Fabric: Install(t), t: t}
	r.device = testenv.Must(r.Open("mock0"))
	r.closeAtEnd(r.device)
	r.pd = testenv.Must(r.device.AllocPD())
	r.closeAtEnd(r.pd)
	r.cq = testenv.Must(r.device.CreateCQ(cqSize))
	r.closeAtEnd(r.cq)
	page := testenv.Must(hostmem.Map(4096))
	t.Cleanup(func() { _ = hostmem.Unmap(page) })
	mr := testenv.Must(r.pd.RegMR(hostmem.Addr(page), 4096, verbs.LocalWrite|verbs.RemoteWrite))
	r.closeAtEnd(mr)
	r.page = uint64(hostmem.Addr(page))
	r.lkey, r.rkey = mr.Keys()
	r.a, r.b = r.newQP(), r.newQP()
	for qp, peer := range map[verbs.QP]verbs.QP{r.a: r.b, r.b: r.a} {
		attr := verbs.QPAttr{Port: 1, MTU: 4096, DestQPN: peer.Num(), Global: true, GIDIndex: 3, DestGID: r.NICs[0].Ports[0].GIDs[3].Raw, Timeout: 14}
		for attr.State = verbs.StateRTR; attr.State <= verbs.StateRTS; attr.State++ {
			testenv.NoError(r.t, qp.Modify(&attr))
		}
	}
	return r
}

func (r *loopback) newQP() verbs.QP {
	qp := testenv.Must(r.pd.CreateQP(r.cq, verbs.QPCap{SendWR: 2, RecvWR: 2, Inline: 16}))
	r.closeAtEnd(qp)
	testenv.NoError(r.t, qp.Modify(&verbs.QPAttr{State: verbs.StateInit, Port: 1, Access: verbs.RemoteWrite}))
	return qp
}

func (r *loopback) write() verbs.SendWR {
	return verbs.SendWR{Addr: r.page, RemoteAddr: r.page + 8, Length: 8, LKey: r.lkey, RKey: r.rkey, Flags: verbs.Signaled}
}

func (r *loopback) status(wr verbs.SendWR) verbs.Status {
	testenv.NoError(r.t, r.cq.Arm())
	testenv.NoError(r.t, r.a.PostSend([]verbs.SendWR{wr}))
	testenv.NoError(r.t, r.cq.Sleep())
	var wc [1]verbs.WC
	testenv.Must(r.cq.Poll(wc[:]))
	return wc[0].Status
}

func TestRequestsFailAsOnANIC(t *testing.T) {
	for name, c := range map[string]struct {
		corrupt func(*loopback, *verbs.SendWR)
		want    verbs.Status
	}{
		"nothing wrong":          {func(*loopback, *verbs.SendWR) {}, verbs.Success},
		"remote key as local":    {func(r *loopback, wr *verbs.SendWR) { wr.LKey = r.rkey }, verbs.LocalProtection},
		"local key as remote":    {func(r *loopback, wr *verbs.SendWR) { wr.RKey = r.lkey }, verbs.RemoteAccess},
		"source out of bounds":   {func(_ *loopback, wr *verbs.SendWR) { wr.Addr += 4089 }, verbs.LocalProtection},
		"offset instead of iova": {func(_ *loopback, wr *verbs.SendWR) { wr.RemoteAddr = 8 }, verbs.RemoteAccess},
		"no receive":             {func(_ *loopback, wr *verbs.SendWR) { wr.Opcode = verbs.OpWriteImm }, verbs.RNRRetryExceeded},
		"too long":               {func(r *loopback, _ *verbs.SendWR) { r.NICs[0].Ports[0].Attr.MaxMessage = 7 }, verbs.LocalLength},
	} {
		t.Run(name, func(t *testing.T) {
			r := newLoopback(t, 8)
			wr := r.write()
			r.Do(func() { c.corrupt(r, &wr) })
			if got := r.status(wr); got != c.want {
				t.Errorf("status %d, want %d", got, c.want)
			}
			if rnr := r.Counts().RNR; (rnr == 1) != (c.want == verbs.RNRRetryExceeded) {
				t.Errorf("%d requests found no receive", rnr)
			}
		})
	}
}

func TestMisuseIsRefusedAndRecorded(t *testing.T) {
	for want, misuse := range map[string]func(*loopback) error{
		"closed before":     func(r *loopback) error { return r.pd.Close() },
		"from state 3 to 2": func(r *loopback) error { return r.a.Modify(&verbs.QPAttr{State: verbs.StateRTR}) },
		"in state 1":        func(r *loopback) error { return r.newQP().PostSend([]verbs.SendWR{r.write()}) },
		"by LID alone": func(r *loopback) error {
			return r.newQP().Modify(&verbs.QPAttr{State: verbs.StateRTR, Port: 1, MTU: 4096, DestLID: 1})
		},
		"retry for ever": func(r *loopback) error {
			qp := r.newQP()
			testenv.NoError(r.t, qp.Modify(&verbs.QPAttr{State: verbs.StateRTR, Port: 1, MTU: 4096, Global: true}))
			return qp.Modify(&verbs.QPAttr{State: verbs.StateRTS, Timeout: 14, RetryCount: 7})
		},
		"send queue of 2":    func(r *loopback) error { return r.a.PostSend(make([]verbs.SendWR, 3)) },
		"receive queue of 2": func(r *loopback) error { return r.a.PostRecv(make([]verbs.RecvWR, 3)) },
		"completion queue of 1": func(r *loopback) error {
			testenv.NoError(r.t, r.a.PostRecv(make([]verbs.RecvWR, 2)))
			testenv.NoError(r.t, r.a.Modify(&verbs.QPAttr{State: verbs.StateError}))
			_, err := r.cq.Poll(make([]verbs.WC, 1))
			return err
		},
		"on-demand paging": func(r *loopback) error {
			_, err := r.pd.RegMR(uintptr(r.page), 8, 1<<6)
			return err
		},
		"without local write": func(r *loopback) error {
			_, err := r.pd.RegMR(uintptr(r.page), 8, verbs.RemoteWrite)
			return err
		},
		"sent inline, which": func(r *loopback) error {
			cudatest.Install(r.t)
			buffer := testenv.Must(r.AttachGPU(r.t, GPUOptions{}).Memory().Alloc(8))
			defer buffer.Free() //nolint:errcheck // the mock's Free does not fail
			return r.a.PostSend([]verbs.SendWR{{Addr: uint64(buffer.Span().Addr()), Length: 8, Flags: verbs.Inline}})
		},
	} {
		t.Run(want, func(t *testing.T) {
			r := newLoopback(t, 1)
			err := misuse(r)
			if got := r.TakeMisuse(); err == nil || len(got) != 1 || !strings.Contains(got[0], want) {
				t.Errorf("error %v and misuse %q", err, got)
			}
		})
	}
}

// The queue pairs here have scatter to CQE, which is an mlx5's default.
func TestShortMessageIntoGPUMemoryIsMisuse(t *testing.T) {
	for length, misuses := range map[uint32]int{1: 1, 64: 1, 65: 0} {
		t.Run(fmt.Sprint(length), func(t *testing.T) {
			r := newLoopback(t, 8)
			cudatest.Install(t)
			inbox := cudatest.Alloc(t, r.AttachGPU(t, GPUOptions{}).Memory(), 128)
			mr := testenv.Must(r.pd.RegMR(inbox.Addr(), inbox.Len(), verbs.LocalWrite))
			r.closeAtEnd(mr)
			key, _ := mr.Keys()
			testenv.NoError(t, r.b.PostRecv([]verbs.RecvWR{{Addr: uint64(inbox.Addr()), Length: 128, LKey: key}}))
			status := r.status(verbs.SendWR{Opcode: verbs.OpSendImm, Addr: r.page, Length: length, LKey: r.lkey})
			if got := r.TakeMisuse(); status != verbs.Success || len(got) != misuses {
				t.Errorf("status %d and misuse %q", status, got)
			}
		})
	}
}

func TestDMABufIsChecked(t *testing.T) {
	r := newLoopback(t, 8)
	cudatest.Install(t)
	page := os.Getpagesize()
	buffer := testenv.Must(r.AttachGPU(t, GPUOptions{}).Memory().Alloc(2 * page))
	file, _, err := buffer.ExportDMABuf()
	testenv.NoError(t, err)
	defer file.Close()
	other := testenv.Must(os.Create(t.TempDir() + "/plain"))
	defer other.Close()

	fd := int(file.Fd())
	for name, c := range map[string]struct {
		fd           int
		offset, iova uint64
		size         int
		want         error
	}{
		"no file":    {-1, 0, 0, 8, syscall.EBADF},
		"plain file": {int(other.Fd()), 0, 0, 8, syscall.EINVAL},
		"too small":  {fd, 1, 1, 2 * page, syscall.EINVAL},
		"misaligned": {fd, 0, 64, 8, syscall.EINVAL},
	} {
		if _, err := r.pd.RegDMABuf(c.fd, c.offset, c.size, c.iova, 0); !errors.Is(err, c.want) {
			t.Errorf("%s: %v, want %v", name, err, c.want)
		}
	}
	r.TakeMisuse()

	// Requests name the iova, which need not be the device address.
	const iova = 1<<40 + 16
	mr := testenv.Must(r.pd.RegDMABuf(fd, uint64(page+16), 8, iova, verbs.LocalWrite|verbs.RemoteWrite))
	r.closeAtEnd(mr)
	cudatest.Write(t, buffer.Span().Slice(page+16, page+24), []byte("previous"))
	wr := r.write()
	_, wr.RKey = mr.Keys()
	wr.RemoteAddr, wr.Length = iova, 4
	status := r.status(wr)
	if got := cudatest.Read(t, buffer.Span().Slice(page+16, page+24)); status != verbs.Success || string(got) != "\x00\x00\x00\x00ious" {
		t.Errorf("status %d, and the GPU holds %q", status, got)
	}
	testenv.NoError(t, buffer.Free())
	if got := r.TakeMisuse(); len(got) != 1 || !strings.Contains(got[0], "freed while it was registered") {
		t.Errorf("misuse %q", got)
	}
}
