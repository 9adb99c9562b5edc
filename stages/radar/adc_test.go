package radar

import (
	"bytes"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/iotest"
	"time"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func randomBytes(n int) []byte {
	data := make([]byte, n)
	testenv.Must(rand.NewChaCha8([32]byte{1}).Read(data))
	return data
}

func pipe(data []byte) io.Reader { return iotest.HalfReader(bytes.NewReader(data)) }

func joined(r *pipelinetest.Recording) []byte { return slices.Concat(r.Payloads()...) }

func TestARecordingIsCutIntoFrames(t *testing.T) {
	p, data := sized(4, 2, 4, 32), randomBytes(3*4096)
	for _, r := range []io.Reader{bytes.NewReader(data), pipe(data)} {
		if out := run(t, ReadADC(r, p)); len(out.Frames) != 3 || !bytes.Equal(joined(out), data) || testenv.Must(ProfileOf(out.Format)) != p {
			t.Errorf("%T: %d frames of %s", r, len(out.Frames), out.Format)
		}
	}
	out := run(t, ReadADC(bytes.NewReader(data), p, Loop(), Frames(7), Slots(1)))
	if !bytes.Equal(joined(out), bytes.Repeat(data, 3)[:7*4096]) || out.Frames[6].Sequence != 6 {
		t.Error("looping gave other frames")
	}
	wantNoAllocation(t, ReadADC(bytes.NewReader(data), p, Loop(), Slots(4)), nil)
}

func TestABadRecordingIsRefused(t *testing.T) {
	p, data := sized(4, 2, 4, 32), randomBytes(2*4096+100)
	long := withHeaders(randomBytes(99*4096), studioHeader)
	for _, c := range []struct {
		source pipeline.Source
		frames int
		want   string
	}{
		{ReadADC(bytes.NewReader(data), p), 0, "are 2.0244 frames of 4096 bytes = 4 loops × 2 chirps (frameCfg)"},
		{ReadADC(bytes.NewReader(slices.Concat(withHeaders(data, studioHeader)...)), p), 0, "are 2.0244 frames"},
		{ReadADC(pipe(data), p), 2, "ends 100 bytes into frame 2"},
		{ReadADC(pipe(append(slices.Concat(withHeaders(data, studioHeader)[:4]...), data[:99]...)), p), 1, "the packet header at byte 5880 is damaged"},
		{ReadADC(pipe(bytes.Repeat(slices.Concat(long...), 2)), p), 99, "packet counter restarts"},
		{ReadADC(pipe(slices.Concat(slices.Concat(long, long[1:])...)), p), 99, "packet counter restarts"},
		{ReadADC(pipe(slices.Concat(slices.Concat(withHeaders(data[:8192], studioHeader), withHeaders(data[100:], studioHeader))...)), p), 2, "packet counter restarts"},
		{ReadADC(bytes.NewReader(nil), p), 0, "empty"},
		{ReadADC(pipe(append([]byte("\xd4\xc3\xb2\xa1"), data...)), p), 0, "a packet capture"},
		{ReadADC(pipe(data), p, Loop()), 0, "cannot loop"},
		{ReadADC(pipe(data), Profile{}), 0, "0 samples a chirp"},
	} {
		out, err := pipelinetest.Run(t.Context(), c.source)
		if wantError(t, err, c.want); len(out.Frames) != c.frames {
			t.Errorf("%s: after %d frames, want %d", c.want, len(out.Frames), c.frames)
		}
	}
}

func withHeaders(data []byte, size int) (packets [][]byte) {
	le := binary.LittleEndian
	for payload := range slices.Chunk(data, 1456) {
		header := le.AppendUint32(nil, uint32(len(packets)+1))
		if size == studioHeader {
			header = le.AppendUint32(header, uint32(len(payload)))
		}
		packets = append(packets, append(le.AppendUint64(header, uint64(1456*len(packets)))[:size], payload...))
	}
	return packets
}

func TestPacketHeadersAreTakenOut(t *testing.T) {
	p, data := sized(4, 2, 4, 32), randomBytes(50*4096)
	for _, size := range []int{studioHeader, wireHeader} {
		packets := withHeaders(data, size)
		packets[0], packets[1], packets[20], packets[70] = packets[1], packets[0], packets[70], packets[20]
		packets = slices.Insert(packets, 100, packets[9], packets[99])
		if out := run(t, ReadADC(bytes.NewReader(slices.Concat(packets...)), p, Loop(), Frames(100))); !bytes.Equal(joined(out), bytes.Repeat(data, 2)) {
			t.Errorf("with %d-byte headers, reordered and repeated: other frames", size)
		}
	}
}

func TestALostPacketShiftsNothing(t *testing.T) {
	p, data := sized(4, 2, 4, 32), randomBytes(10*4096)
	// Packet 2 is shared by frames 0 and 1. Packets 11 to 14 hold the end of frame 3, frame 4, and the start of 5.
	file := slices.Concat(slices.Delete(slices.Delete(withHeaders(data, studioHeader), 11, 15), 2, 3)...)
	clear(data[2*1456 : 3*1456])
	clear(data[11*1456 : 15*1456])
	for _, c := range []struct {
		options []SourceOption
		want    []uint64
	}{{nil, []uint64{2, 6, 7, 8, 9}}, {[]SourceOption{KeepIncomplete(), Slots(1)}, []uint64{0, 1, 2, 3, 5, 6, 7, 8, 9}}} {
		out := run(t, ReadADC(bytes.NewReader(file), p, c.options...))
		if len(out.Frames) != len(c.want) || int(out.Dropped["incomplete"]) != 10-len(c.want) {
			t.Fatalf("%d frames, and %v dropped", len(out.Frames), out.Dropped)
		}
		for i, f := range out.Frames {
			if n := c.want[i]; f.Sequence != n || !bytes.Equal(f.Data, data[n*4096:][:4096]) || (f.Flags == pipeline.Incomplete) != (n < 6 && n != 2) {
				t.Errorf("frame %d, with flags %d, is not frame %d", f.Sequence, f.Flags, n)
			}
		}
	}
}

func TestARecordingKeepsItsOwnTimes(t *testing.T) {
	p, data := sized(4, 2, 4, 91), randomBytes(4*8*1456) // eight packets a frame
	p.FramePeriod = 0.1
	packets := withHeaders(data, studioHeader)
	for name, c := range map[string]struct {
		file []byte
		want []int64 // milliseconds
	}{
		"looped":       {data, []int64{0, 100, 200, 300, 400, 500}},
		"with losses":  {slices.Concat(slices.Delete(slices.Clone(packets), 8, 17)...), []int64{0, 300, 400, 700, 800}},
		"a later file": {slices.Concat(packets[16:]...), []int64{200, 300, 400, 500}},
	} {
		var got []int64
		for _, f := range run(t, ReadADC(bytes.NewReader(c.file), p, Loop(), Frames(uint64(len(c.want)))), RangeDoppler(), CFAR(1e-6, Cells(0, 1))).Frames {
			got = append(got, f.Captured.UnixMilli())
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: captured at %v ms, want %v", name, got, c.want)
		}
	}
	before := time.Now()
	frames := run(t, ReadADC(pipe(data), p)).Frames
	if first := frames[0].Captured; first.Before(before) || frames[3].Captured.Sub(first) != 300*time.Millisecond {
		t.Errorf("from a pipe at %v: captured from %v to %v", before, first, frames[3].Captured)
	}
	if p := testProfile("100 1 0", "100 2 0"); p.FramePeriod != 0 {
		t.Errorf("frames that follow a hardware trigger have a period of %g s", p.FramePeriod)
	}
}

func FuzzReadADC(f *testing.F) {
	f.Add(randomBytes(1024), true, uint8(0))
	f.Add(slices.Concat(withHeaders(randomBytes(2048), studioHeader)...), true, uint8(1))
	f.Add(slices.Concat(withHeaders(randomBytes(2048), wireHeader)...), false, uint8(2))
	f.Fuzz(func(t *testing.T, data []byte, file bool, encoding uint8) {
		p := encoded(sized(2, 1, 4, 16), []Encoding{"", TwoLanesInFour, OffsetBinary, BigEndian, TwosComplement}[encoding%5])
		r := pipe(data)
		if file {
			r = bytes.NewReader(data)
		}
		out, err := pipelinetest.Run(t.Context(), ReadADC(r, p, KeepIncomplete(), Slots(2)))
		if err != nil && bytes.Contains([]byte(err.Error()), []byte("panic")) {
			t.Fatal(err)
		}
		for i, frame := range out.Frames {
			if len(frame.Data) != 512 || i > 0 && frame.Sequence <= out.Frames[i-1].Sequence {
				t.Fatalf("frame %d has %d bytes, and the number %d", i, len(frame.Data), frame.Sequence)
			}
		}
	})
}
