package video

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/codec"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// A DecodeOption configures [Decode].
type DecodeOption func(*decodeStage)

// DecodeOnGPU decodes on the GPU with that index, whichever the input is meant for.
func DecodeOnGPU(index int) DecodeOption {
	return func(s *decodeStage) {
		s.device = func(pipeline.Input) (*gpu.Device, error) { return gpu.Open(index) }
	}
}

// DecodeOnHost decodes with FFmpeg into host memory, even if the input is meant for a GPU.
func DecodeOnHost() DecodeOption {
	return func(s *decodeStage) {
		s.device = func(pipeline.Input) (*gpu.Device, error) { return nil, nil }
	}
}

// RequireHardware makes it an error if a GPU cannot decode the stream, so that FFmpeg is never used.
func RequireHardware() DecodeOption { return func(s *decodeStage) { s.requireHardware = true } }

// Decode returns a processor that decodes H.264, H.265 and MJPEG. Any other frames pass through untouched.
//
// If the input is meant for a GPU ([pipeline.Input.Device]), NVDEC or nvJPEG decodes it there. What they cannot decode,
// FFmpeg does, and the pictures are copied to the GPU: see [RequireHardware]. Otherwise FFmpeg decodes into host memory.
// The stage's [pipeline.Stats] name the decoder, and give the reason for a fallback.
//
// H.264 and H.265 in 4:2:0 become [NV12], and anything else becomes the planar format of its subsampling. Pictures come out
// in display order, each with its own frame's identity, times, metadata and trace. A picture in which the decoder finds
// damage has the flag [pipeline.Incomplete], as do all that follow it up to the next key frame. A frame that gives no
// picture is dropped as "undecodable", and one with the flag [pipeline.Hidden] as "filtered". Only MJPEG
// can have [pipeline.Node.Workers].
func Decode(options ...DecodeOption) pipeline.Processor {
	inputDevice := func(in pipeline.Input) (*gpu.Device, error) { return in.Device, nil }
	s := stagekit.Apply(decodeStage{device: inputDevice, openHardware: openHardware}, options)
	return stagekit.Processor("decode", s.open)
}

// A decoder decodes pictures of one layout, and gives them to its [pictureQueue]. It is never used concurrently, but it
// may be used from any thread, and may outlast the stage's opening.
//
// Damaged data is no error. The decoder calls [pictureQueue.damaged] for a unit that it could not decode whole, before it
// delivers the picture of that unit or of any later one.
//
// An error from the queue is returned as it is. After any error the decoder is closed. An [unsupportedError], from opening
// or from decoding a key frame, selects FFmpeg. Any other error from opening fails the stage. One from decode or flush has
// the decoder made anew at a key frame, which may be the one that it failed on.
type decoder interface {
	// decode takes one picture's unit, which is valid only during the call, and delivers each picture that is now due,
	// in display order. Tags ascend. The first unit is a key frame, as is the first after a flush.
	decode(unit []byte, tag int64) error
	// flush delivers every picture that is waiting for its turn, and forgets the reference pictures.
	flush() error
	// close frees the decoder, once the work that it has enqueued on the GPU has finished.
	close() error
}

// A decoderConfig is what a decoder is opened with.
type decoderConfig struct {
	// params have been checked against the limits, and describe every key frame that the decoder will be given. A decoder
	// must still take a picture of another size for damage.
	params codec.Params
	// layout is that of the pictures to deliver. Its rows are not padded.
	layout Layout
	device *gpu.Device // nil for the host
	live   bool
	out    *pictureQueue
}

// An unsupportedError says why a GPU cannot decode a stream, and what would let it.
type unsupportedError struct{ error }

func unsupportedf(format string, args ...any) error {
	return unsupportedError{fmt.Errorf(format, args...)}
}

func isUnsupported(err error) bool { return errors.As(err, new(unsupportedError)) }

// A decodeStage holds only options, because many feeds may open it at once.
type decodeStage struct {
	device          func(pipeline.Input) (*gpu.Device, error)
	requireHardware bool
	openHardware    func(decoderConfig) (decoder, error)
}

func openHardware(c decoderConfig) (decoder, error) {
	if c.params.Codec == codec.MJPEG {
		return openNVJPEG(c)
	}
	return openNVDEC(c)
}

func (s *decodeStage) open(env *pipeline.Env) (pipeline.Handler, error) {
	d, _ := env.Carried().(*decoding)
	if d == nil {
		d = &decoding{stage: s}
	}
	d.out.env = env
	carried := false
	env.Defer(func() error {
		if carried {
			return nil
		}
		return d.closeDecoder(causeAbandoned)
	})
	in, err := stagekit.SoleInput(env)
	if err != nil {
		return nil, err
	}
	if in.Format.Kind != stagekit.CompressedVideoKind {
		if err := d.finishEarlierInput(); err != nil {
			return nil, err
		}
		env.NoteMethod("", "")
		return stagekit.PassOn(env, in)
	}
	stated, device, err := s.check(env, in)
	if err != nil {
		return nil, err
	}
	env.OnEnd(func(ctx context.Context, end pipeline.End) error {
		if carried = end.Reopening && env.Workers() == 1; carried {
			env.Carry(d, func() { _ = d.closeDecoder(causeAbandoned) }) // only a GPU's fault fails it, and that has been reported
			return nil
		}
		d.out.ctx = ctx
		return d.flush()
	})
	return d.handle, d.open(in, stated, device)
}

// check returns what the input's format states, and the GPU to decode on, if any.
func (s *decodeStage) check(env *pipeline.Env, in pipeline.Input) (stated codec.Params, device *gpu.Device, err error) {
	if stated, err = codec.ParamsOf(in.Format); err != nil {
		return stated, nil, err
	}
	if device, err = s.device(in); err != nil {
		return stated, nil, err
	}
	switch chained := stated.Codec != codec.MJPEG; {
	case in.Set:
		err = errors.New("each stream of a set needs a decoder of its own: add it in the function given to Each")
	case chained && env.Workers() > 1:
		err = fmt.Errorf("each picture of %s depends on those before it, so it cannot have workers: leave out Node.Workers", stated.Codec)
	case stated.Width == 0 && env.Workers() > 1:
		err = errors.New("its workers need the pictures' size before the first frame: state the width and height in the format, or leave out Node.Workers")
	case chained && !in.Format.KeyFrames:
		err = in.Mismatch("a format with KeyFrames, which video.Compressed makes")
	case s.requireHardware && device == nil:
		err = errors.New("hardware decoding is required, but the frames are not meant for a GPU: choose one, with stages.OnGPU or --gpu")
	}
	return stated, device, cmp.Or(err, stagekit.OnHost(in))
}

// decodedLayout returns the layout that every decoder gives a stream's pictures.
func decodedLayout(p codec.Params) (Layout, error) {
	l := Layout{
		Width: p.Width, Height: p.Height, Depth: p.Depth, Rate: p.Rate, Aspect: Aspect{p.AspectNum, p.AspectDen},
		Siting: Siting(p.Siting), Range: Range(p.Range), Matrix: Matrix(p.Matrix), Scan: Scan(p.Scan),
	}
	switch chroma := cmp.Or(p.Chroma, codec.Chroma420); {
	case chroma == codec.Chroma440:
		return l, fmt.Errorf("%w: no pixel format holds JPEG in 4:4:0: encode it in 4:2:0, 4:2:2 or 4:4:4", codec.ErrUnsupported)
	case chroma == codec.Chroma420 && p.Codec != codec.MJPEG:
		l.Pixels = NV12
	case chroma == codec.Mono:
		l.Pixels = Mono
	default:
		l.Pixels = Pixels("yuv" + chroma)
	}
	return l.complete()
}
