package capture

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	pt "github.com/penstock-go/penstock/internal/packet/packettest"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages/radar"
)

// These tests spell out their packets word by word, after the figures of VITA 49.2.
const (
	dataWord, contextWord = 0x18e00000, 0x48e00000 // with a class id, POSIX seconds and picoseconds
	complex16             = 0xa00003cf
	firstSecond           = 1_700_000_000 // 2023-11-14T22:13:20Z
	perPacket             = 360           // samples, at a million a second
)

func vrt(word uint32, count int, microseconds int64, body ...uint32) []byte {
	picoseconds := microseconds % 1e6 * 1e6
	words := append([]uint32{0, 1, 0x6a621e, word >> 30, uint32(firstSecond + microseconds/1e6), uint32(picoseconds >> 32), uint32(picoseconds)}, body...)
	words[0] = word | uint32(count&15)<<16 | uint32(len(words))
	packet, _ := binary.Append(nil, be, words)
	return packet
}

func wide(v int64) []uint32    { return []uint32{uint32(v >> 32), uint32(v)} }
func inHertz(v int64) []uint32 { return wide(v << 20) }

// contextWith gives 16 bits at 1 MS/s and 1 GHz, amended by fields, which go by their bits in CIF0.
func contextWith(fields map[int][]uint32) []byte {
	usual := map[int][]uint32{27: inHertz(1e9), 21: inHertz(1e6), 15: {complex16, 0}}
	body := []uint32{0}
	for bit := 30; bit >= 15; bit-- {
		words, ok := fields[bit]
		if !ok {
			words = usual[bit]
		}
		if words != nil {
			body = append(body, words...)
			body[0] |= 1 << bit
		}
	}
	return vrt(contextWord, 0, 0, body...)
}

// A tone is 100 packets, in each of which the samples are 8000+1j, 8000+2j and so on.
type tone struct {
	word    uint32
	delay   func(packet int) int64  // microseconds
	trailer func(packet int) uint32 // nil for none
}

func (s tone) after(context []byte) [][]byte {
	packets := [][]byte{context}
	for i := range 100 {
		word, at, body := s.word|dataWord, int64(i*perPacket), make([]uint32, perPacket)
		if s.word>>20&15 != 0 {
			word = word&^(15<<20) | s.word
		}
		for k := range body {
			body[k] = 8000<<16 | uint32(k+1)
		}
		if s.delay != nil {
			at += s.delay(i)
		}
		if s.trailer != nil {
			word, body = word|1<<26, append(body, s.trailer(i))
		}
		packets = append(packets, vrt(word, i, at, body...))
	}
	return packets
}

func from(first int, microseconds int64) func(int) int64 {
	return func(i int) int64 { return microseconds * int64(min(i/first, 1)) }
}

func between(first, end int, trailer uint32) func(int) uint32 {
	return func(i int) uint32 {
		if i >= first && i < end {
			return trailer
		}
		return trailer &^ 0xfffff // only the enables
	}
}

func radioOf(t *testing.T, packets [][]byte, options ...Option) *Receiver {
	return VITA49(fromBytes(pt.Capture(t, 4991, packets...)), options...)
}

// wantSigMF records a receiver, and compares the captures and annotations, each as its values in the order of their keys.
func wantSigMF(t *testing.T, r *Receiver, want string) {
	t.Helper()
	name := filepath.Join(t.TempDir(), "out.sigmf-meta")
	testenv.NoError(t, pipelinetest.Into(t.Context(), r, radar.WriteSigMF(name)))
	file, err := os.Open(name)
	testenv.NoError(t, err)
	defer file.Close()
	var m struct{ Captures, Annotations []map[string]any }
	d := json.NewDecoder(file)
	if d.UseNumber(); d.Decode(&m) != nil {
		t.Fatal("the metadata is not JSON")
	}
	var lines []string
	for _, o := range slices.Concat(m.Captures, m.Annotations) {
		line := fmt.Sprint(o["core:sample_start"])
		for _, key := range []string{"global_index", "datetime", "sample_count", "label"} {
			if v, ok := o["core:"+key]; ok {
				line += fmt.Sprint(" ", key, "=", strings.TrimPrefix(fmt.Sprint(v), "2023-11-14T22:"))
			}
		}
		lines = append(lines, line)
	}
	if got := strings.Join(lines, "; "); got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}

func TestVITAByteOrderBySenderAndBySetting(t *testing.T) {
	const swapped = 16415 // 8000 is 0x1f40
	standard, grDIFI := contextWith(nil), contextWith(map[int][]uint32{15: {0xa00007cf, 0}})
	for name, c := range map[string]struct {
		context []byte
		options []Option
		want    int16
	}{
		"standard":                {standard, nil, swapped},
		"gr-difi":                 {grDIFI, nil, 8000},
		"gr-difi, with a depth":   {grDIFI, []Option{Bits(16)}, 8000},
		"set to little":           {standard, []Option{ByteOrder(binary.LittleEndian)}, 8000},
		"gr-difi, but set to big": {grDIFI, []Option{ByteOrder(binary.BigEndian)}, swapped},
	} {
		packets := tone{}.after(c.context)
		for _, p := range packets[1:] {
			for value := range slices.Chunk(p[28:], 2) {
				slices.Reverse(value)
			}
		}
		o := runReceiver(t, radioOf(t, packets, append(c.options, FrameBytes(1000))...))
		if data := slices.Concat(o.Payloads()...); o.err != nil || len(data) != 144000 {
			t.Errorf("%s: %d bytes: %v", name, len(data), o.err)
		} else if word(data, 0) != c.want || c.want == 8000 && word(data, 2*35999+1) != perPacket {
			t.Errorf("%s: the first value is %d, want %d", name, word(data, 0), c.want)
		}
	}
}

func TestVITATimeGapsStartCaptures(t *testing.T) {
	const first = "0 datetime=13:20.000000000Z"
	for name, c := range map[string]struct {
		tone
		lost int
		want string
	}{
		"5 ms":             {tone{delay: from(50, 5000)}, 0, first + "; 18000 global_index=23000 datetime=13:20.023000000Z"},
		"a minute":         {tone{delay: from(50, 60e6)}, 0, first + "; 18000 global_index=60018000 datetime=14:20.018000000Z"},
		"part of a packet": {tone{delay: from(50, 20)}, 0, first + "; 18000 global_index=18020 datetime=13:20.018020000Z"},
		"two gaps": {tone{delay: func(i int) int64 { return from(20, 130)(i) + from(70, 1000)(i) }}, 0,
			first + "; 7200 global_index=7330 datetime=13:20.007330000Z; 25200 global_index=26330 datetime=13:20.026330000Z"},
		"a step back":   {tone{delay: from(50, -10000)}, 0, first + "; 18000 datetime=13:20.008000000Z"},
		"jitter":        {tone{delay: func(i int) int64 { return int64(i * i % 11) }}, 0, first},
		"a lost packet": {tone{}, 50, first + "; 16200 global_index=32400 datetime=13:20.032400000Z"},
	} {
		t.Run(name, func(t *testing.T) {
			packets := c.after(contextWith(nil))
			if c.lost != 0 {
				packets = without(packets, c.lost, c.lost+1)
			}
			wantSigMF(t, radioOf(t, packets), c.want)
		})
	}
}

func TestVITARefusesTimestampsThatContradictTheRate(t *testing.T) {
	packets := tone{delay: func(i int) int64 { return int64(40 * i) }}.after(contextWith(nil))
	if o := runReceiver(t, radioOf(t, packets)); len(o.Frames) > 0 || o.err == nil || !strings.Contains(o.err.Error(), "the timestamps give 900000 Hz") {
		t.Errorf("%d frames: %v", len(o.Frames), o.err)
	}
	for _, rate := range []float64{9e5, 1e6} {
		if o := runReceiver(t, radioOf(t, packets, SampleRate(rate))); o.err != nil || len(o.Frames) != 3 {
			t.Errorf("at %g Hz, %d frames: %v", rate, len(o.Frames), o.err)
		}
	}
	changed := slices.Concat(tone{}.after(contextWith(nil)), packets[1:])
	if o := runReceiver(t, radioOf(t, changed)); o.err != nil || len(o.Formats) != 2 || o.Format.Rate != (pipeline.Rate{}) {
		t.Errorf("a rate that changes unannounced gives %v: %v", o.Formats, o.err)
	}
}

func TestVITAFrequencyIsThatAtZeroHertz(t *testing.T) {
	const inverted = 1<<26 | 1<<14
	// CIF7 asks for each field's value, its mean and a probability.
	statistics := vrt(contextWord, 0, 0, slices.Concat([]uint32{1<<27 | 1<<15 | 1<<7, 1<<31 | 1<<30 | 1<<20},
		inHertz(2e9), inHertz(3e9), []uint32{0, complex16, 0, 0, 0, 0})...)
	for name, c := range map[string]struct {
		tone
		context   []byte
		frequency float64
		q         int16
	}{
		"RF offset":             {tone{}, contextWith(map[int][]uint32{26: inHertz(250e3)}), 1_000_250_000, 1},
		"IF reference":          {tone{}, contextWith(map[int][]uint32{28: inHertz(250e3)}), 999_750_000, 1},
		"both, negative":        {tone{}, contextWith(map[int][]uint32{28: inHertz(-1e3), 26: inHertz(-250e3)}), 999_751_000, 1},
		"IF band offset":        {tone{}, contextWith(map[int][]uint32{25: inHertz(250e3)}), 1e9, 1},
		"no RF":                 {tone{}, contextWith(map[int][]uint32{28: inHertz(250e3), 27: nil}), 0, 1},
		"inverted":              {tone{}, contextWith(map[int][]uint32{28: inHertz(250e3), 16: {inverted}}), 1_000_250_000, -1},
		"inverted, by trailers": {tone{trailer: between(0, 100, inverted)}, contextWith(map[int][]uint32{28: inHertz(250e3)}), 1_000_250_000, -1},
		"with statistics":       {tone{}, statistics, 2e9, 1},
	} {
		o := runReceiver(t, radioOf(t, c.after(c.context)))
		if q, _ := radar.IQOf(o.Format); o.err != nil || len(o.Formats) != 1 || q.Frequency != c.frequency {
			t.Errorf("%s: %.0f Hz in %d formats, want %.0f: %v", name, q.Frequency, len(o.Formats), c.frequency, o.err)
		} else if data := o.Frames[1].Data; word(data, 0) != 8000 || word(data, 1) != c.q {
			t.Errorf("%s: the first sample is %d%+dj", name, word(data, 0), word(data, 1))
		}
	}
	// A context may give only what has changed.
	retuned := slices.Insert(tone{}.after(contextWith(nil)), 51, contextWith(map[int][]uint32{27: nil, 26: inHertz(5), 21: nil, 15: nil}))
	o := runReceiver(t, radioOf(t, retuned))
	if len(o.Formats) != 2 || o.Formats[0].Attrs["frequency_hz"] != "1000000000" || o.Format.Attrs["frequency_hz"] != "1000000005" || o.Discontinuities != 0 {
		t.Errorf("a change of offset gives %v; %v", o.Formats, o.Report)
	}
}

func TestConjugationSaturates(t *testing.T) {
	bytes8, words16 := []byte{0x80, 0x80, 3, 4}, []byte{0, 0x80, 0, 0x80}
	conjugate(bytes8, 8)
	conjugate(words16, 16)
	if !bytes.Equal(bytes8, []byte{0x80, 127, 3, 256 - 4}) || word(words16, 0) != math.MinInt16 || word(words16, 1) != math.MaxInt16 {
		t.Errorf("got %v and %v", bytes8, words16)
	}
}

func TestVITADates(t *testing.T) {
	// GPS time counts from 1980-01-06, and has been 18 s ahead of UTC since 2017.
	gps := tone{word: 0xa << 20, delay: func(int) int64 { return (18 - 315964800) * 1e6 }}
	for i, packets := range [][][]byte{gps.after(contextWith(nil)), tone{}.after(contextWith(map[int][]uint32{20: wide(-10e9)}))} {
		wantSigMF(t, radioOf(t, packets), [...]string{"0 datetime=13:20.000000000Z", "0 datetime=13:19.999990000Z"}[i])
	}
	unset := tone{delay: func(int) int64 { return -firstSecond * 1e6 }}
	wantSigMF(t, radioOf(t, unset.after(contextWith(nil))), "0")
	frozen := tone{delay: func(i int) int64 { return int64(-i * perPacket) }}
	wantSigMF(t, radioOf(t, frozen.after(contextWith(nil))), "0 datetime=2026-03-01T12:00:00.000001000Z") // its arrival
}

func TestVITAIndicatorsFlagTheirSamples(t *testing.T) {
	const (
		valid, clipped, loss = 1<<30 | 1<<18, 1<<25 | 1<<13, 1<<24 | 1<<12
		first                = "0 datetime=13:20.000000000Z"
		resumed              = first + "; 3600 global_index=7200 datetime=13:20.007200000Z"
	)
	usual := contextWith(nil)
	invalid := tone{trailer: func(i int) uint32 { return between(0, 10, valid)(i) | between(20, 100, valid)(i) }}.after(usual)
	byContext := slices.Insert(tone{}.after(usual), 21, contextWith(map[int][]uint32{16: {valid}}))
	byContext = slices.Insert(byContext, 11, contextWith(map[int][]uint32{16: {1 << 30}}))
	for name, c := range map[string]struct {
		*Receiver
		want, report string
	}{
		"invalid":             {radioOf(t, invalid), resumed, "marked invalid: 10"},
		"invalid, by context": {radioOf(t, byContext), resumed, "marked invalid: 10"},
		"invalid, kept":       {radioOf(t, invalid, KeepIncomplete()), first + "; 3600 sample_count=3600 label=invalid", "marked invalid: 10"},
		"over range":          {radioOf(t, tone{trailer: between(50, 52, clipped)}.after(usual)), first + "; 16200 sample_count=16200 label=over-range", "marked over range: 2"},
		"sample loss":         {radioOf(t, tone{trailer: between(50, 51, loss)}.after(usual)), first + "; 18000 datetime=13:20.018000000Z", "discontinuities: 1"},
		"not enabled":         {radioOf(t, tone{trailer: func(int) uint32 { return 0x3f000 }}.after(usual)), first, "; 0 lost"},
		"zero-filled":         {radioOf(t, without(tone{}.after(usual), 50, 51), KeepIncomplete()), first + "; 16200 sample_count=16200 label=incomplete", "frames: 1"},
	} {
		t.Run(name, func(t *testing.T) {
			if wantSigMF(t, c.Receiver, c.want); !strings.HasSuffix(c.Report().String(), c.report) {
				t.Error(c.Report())
			}
		})
	}
}

func TestVITARefusesOtherDataByName(t *testing.T) {
	format := func(first, second uint32) [][]byte {
		return tone{}.after(contextWith(map[int][]uint32{15: {first, second}}))
	}
	spectra := tone{word: 1 << 24}.after(contextWith(nil))
	for want, packets := range map[string][][]byte{
		"spectrum data":              spectra,
		"vector size":                format(complex16, 1),
		"real samples":               format(0x800003cf, 0),
		"polar samples":              format(0xc00003cf, 0),
		"unsigned samples":           format(0xb00003cf, 0),
		"floating-point samples":     format(0xad0003cf, 0),
		"repeated sample components": format(0xa08003cf, 1<<16),
		"channel tags":               format(0xa00103cf, 0),
		"padding":                    format(0xa00003cb, 0),
		"not valid":                  tone{trailer: between(0, 0, 1<<30)}.after(contextWith(nil)),
	} {
		if o := runReceiver(t, radioOf(t, packets)); len(o.Frames) > 0 || o.err == nil || !strings.Contains(o.err.Error(), want) {
			t.Errorf("want %q, got %d frames: %v", want, len(o.Frames), o.err)
		}
	}
	usual := tone{}.after(contextWith(nil))
	if o := runReceiver(t, radioOf(t, slices.Concat(usual, format(complex16, 1)))); len(o.Frames) != 3 || o.err == nil || !strings.Contains(o.err.Error(), "vector size") {
		t.Errorf("after a change to vectors, %d frames: %v", len(o.Frames), o.err)
	}
	be.PutUint32(spectra[1][4:], 9)
	if o := runReceiver(t, radioOf(t, slices.Insert(usual, 0, spectra[1]))); len(o.Frames) != 3 || o.err != nil {
		t.Errorf("after another stream's spectrum, %d frames: %v", len(o.Frames), o.err)
	}
}
