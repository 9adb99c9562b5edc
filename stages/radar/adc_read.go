package radar

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/penstock-go/penstock/internal/host/interrupt"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// ReadADC returns a source of the frames in a TI adc_data.bin, file or pipe, which it reads straight into its
// ring's slots. The caller closes r after the pipeline has run.
//
// A file that is not a whole number of the profile's frames is refused before the first; a pipe fails after
// its whole frames. A recording that still holds the DCA1000's packet headers, such as mmWave Studio's
// adc_data_Raw_0.bin, is recognised and put in order: see [KeepIncomplete]. Samples that are not in
// the profile's [Encoding] are refused.
//
// Capture times are a [Profile.FramePeriod] apart, from 1970 for a file and from its first frame's arrival for a pipe.
func ReadADC(r io.Reader, p Profile, options ...SourceOption) pipeline.Source {
	return &adcReader{r, p, stagekit.Apply(sourceConfig{source: "ReadADC"}, options)}
}

type adcReader struct {
	input   io.Reader
	profile Profile
	sourceConfig
}

func (*adcReader) Name() string { return "read-adc" }

func (r *adcReader) Produce(ctx context.Context, env *pipeline.Env) error {
	format, err := r.profile.Format()
	if err != nil {
		return err
	}
	decoder, err := r.profile.NewDecoder()
	if err != nil {
		return err
	}
	file := measure(r.input)
	if r.Loop && file == nil {
		return stagekit.ErrCannotLoop
	}
	input := interrupt.Reader(ctx, r.input)
	in := bufio.NewReaderSize(input, 4096) // small, so that nearly all of a frame bypasses it
	header, err := r.recognise(in)
	if err != nil {
		return err
	}
	if file != nil {
		if err := r.checkLength(file, header, decoder.Expansion()); err != nil {
			return err
		}
		in.Reset(input)
	}
	if header != 0 {
		env.Logger().Info("the recording still holds packet headers, which are taken out", "header_bytes", header)
	}
	out, err := r.newOutput(env, format)
	if err != nil {
		return err
	}
	run := adcRun{adcReader: r, env: env, out: out, times: stagekit.NewTimeline(r.input), isFile: file != nil}
	run.times.SetRate(format.Rate)
	for plain := (&plainFrames{in: in, decoder: decoder}); ; in.Reset(input) {
		before := run.sent
		var frames frameReader = plain
		if header != 0 {
			frames = newPackets(in, header, decoder)
		}
		if err := run.pass(ctx, frames); err != nil || !r.Loop || run.sent == before || r.LimitReached(run.sent) {
			return err
		}
		if err := file.seek(0); err != nil {
			return err
		}
	}
}

// recognise returns the size of the input's packet headers, or 0.
func (r *adcReader) recognise(in *bufio.Reader) (int, error) {
	start, err := in.Peek(sniffBytes)
	switch {
	case err != nil && !errors.Is(err, io.EOF):
		return 0, fmt.Errorf("read frame 0: %w", err)
	case len(start) == 0:
		return 0, errors.New("the recording is empty")
	case len(start) >= 4 && slices.Contains([]string{"\xd4\xc3\xb2\xa1", "\xa1\xb2\xc3\xd4", "\x4d\x3c\xb2\xa1", "\xa1\xb2\x3c\x4d", "\n\r\r\n"}, string(start[:4])):
		return 0, errors.New("this is a packet capture, not bare samples: name it .pcap, and read it as DCA1000 packets")
	}
	return packetHeader(start), nil
}

// checkLength leaves the file at its start.
func (r *adcReader) checkLength(file *extent, header, expansion int) error {
	n, frame := file.length, int64(r.profile.FrameBytes()*expansion)
	fix := fmt.Sprintf("keep its whole frames with head -c %d", n/frame*frame)
	if header != 0 {
		var err error
		if n, err = packetsLength(file, header); err != nil {
			return err
		}
		fix = "pipe it in to get its whole frames"
	}
	if n < frame {
		fix = "it holds no whole frame"
	}
	if n%frame != 0 {
		return fmt.Errorf("the profile does not fit the recording: its %d bytes of samples are %.4f frames of %s. "+
			"Give the .cfg that it was recorded with; if it was cut short, %s", n, float64(n)/float64(frame), r.profile.spell(), fix)
	}
	return file.seek(0)
}

// spell shows where a frame's size comes from, and the lines of the .cfg that say so.
func (p Profile) spell() string {
	size, idle := p.FrameBytes(), ""
	if p.Encoding == TwoLanesInFour {
		size, idle = 2*size, " × 2 (the idle lanes)"
	}
	return fmt.Sprintf("%d bytes = %d loops × %d chirps (frameCfg) × %d receivers (channelCfg) × %d samples (profileCfg) × %d bytes (adcCfg)%s",
		size, p.Loops, p.Chirps, p.slots(), p.Samples, 2*p.wordsPerSample(), idle)
}

// An extent is what is left of an input that can seek.
type extent struct {
	io.ReadSeeker
	start, length int64
}

// measure returns nil for an input with no known end.
func measure(r io.Reader) *extent {
	start, seekable := stagekit.Position(r)
	if !seekable {
		return nil
	}
	s := r.(io.ReadSeeker)
	end, err := s.Seek(0, io.SeekEnd)
	if e := (&extent{s, start, end - start}); err == nil && e.seek(0) == nil && end > start {
		return e
	}
	return nil
}

func (e *extent) seek(offset int64) error {
	if _, err := e.Seek(e.start+offset, io.SeekStart); err != nil {
		return fmt.Errorf("go to byte %d of the recording: %w", offset, err)
	}
	return nil
}

// A frameReader cuts a recording into frames.
type frameReader interface {
	// next says how many frames of that size are wholly lost before the next one, or returns io.EOF.
	next(size int) (lost int, err error)
	// fill is io.ReadFull, with the words decoded, and says whether part of the frame is missing.
	fill(frame []byte) (n int, holes bool, err error)
}

type plainFrames struct {
	in      *bufio.Reader
	decoder *Decoder
	stored  []byte // a frame, if it is larger before it is decoded
	at      int64
}

func (p *plainFrames) next(int) (int, error) {
	_, err := p.in.Peek(1)
	return 0, err
}

func (p *plainFrames) fill(frame []byte) (int, bool, error) {
	stored := frame
	if size := len(frame) * p.decoder.Expansion(); size > len(frame) {
		p.stored = slices.Grow(p.stored[:0], size)[:size]
		stored = p.stored
	}
	n, err := io.ReadFull(p.in, stored)
	if err == nil {
		err = p.decoder.Check(stored, p.at)
	}
	if p.at += int64(n); err == nil {
		p.decoder.Decode(frame, stored)
	}
	return n, false, err
}

// An adcRun is the state of one run.
type adcRun struct {
	*adcReader
	env            *pipeline.Env
	out            *pipeline.Output
	times          stagekit.Timeline
	isFile         bool
	sent, sequence uint64
}

func (r *adcRun) pass(ctx context.Context, frames frameReader) error {
	size := r.profile.FrameBytes()
	for n := 0; !r.LimitReached(r.sent); n++ {
		lost, err := frames.next(size)
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("read frame %d: %w", n, err)
		}
		switch {
		case n > 0:
			n += lost
			r.drop(lost)
		case r.sequence == 0 && r.isFile: // a later file of a long recording has lost nothing, but starts later
			r.times.Skip(uint64(lost))
		}
		d, err := r.out.Claim(ctx)
		if err != nil {
			return err
		}
		got, holes, err := frames.fill(d.Data().Bytes())
		if err != nil || holes && !r.keepIncomplete {
			d.Discard()
		}
		switch {
		case errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF):
			return fmt.Errorf("the recording ends %d bytes into frame %d: it is cut off, or its frames are not %s", got, n, r.profile.spell())
		case err != nil:
			return fmt.Errorf("read frame %d: %w", n, err)
		case holes && !r.keepIncomplete:
			r.drop(1)
			continue
		case holes:
			d.SetFlags(pipeline.Incomplete)
		}
		d.SetSequence(r.sequence)
		r.times.Stamp(d)
		r.sent, r.sequence = r.sent+1, r.sequence+1
		if err := d.Send(size); err != nil {
			return err
		}
	}
	return nil
}

func (r *adcRun) drop(n int) {
	if n > 0 {
		r.env.Drop("incomplete", n)
		r.times.Skip(uint64(n))
		r.sequence += uint64(n)
	}
}
