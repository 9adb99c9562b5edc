package radar

import (
	"fmt"
	"math"
	"slices"

	"github.com/penstock-go/penstock/gpuring"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

const maxChannels = 4096

// An IQ describes a stream of radio samples, split into frames. A frame's shape is Samples, then Channels if there are
// several, then 2 if Pairs is set. A frame may hold fewer than Samples samples.
type IQ struct {
	// Type is the sample type, such as [pipeline.ComplexInt16]. In unsigned types, mid-scale means zero.
	Type pipeline.Type
	// Pairs means that a sample is two elements of Type, I then Q. It is for types that have no complex form.
	Pairs      bool
	Samples    int     // the maximum per frame and channel
	Channels   int     // interleaved sample by sample; 0 means 1
	SampleRate float64 // Hz; 0 if unknown
	Frequency  float64 // the centre frequency in Hz; 0 if unknown
}

var complexElements = map[pipeline.Type]pipeline.Type{
	pipeline.ComplexInt8: pipeline.Int8, pipeline.ComplexInt16: pipeline.Int16,
	pipeline.Complex64: pipeline.Float32, pipeline.Complex128: pipeline.Float64,
}

// element returns the type of one I or Q value, and whether the samples are complex.
func (q IQ) element() (t pipeline.Type, isComplex bool) {
	if t, ok := complexElements[q.Type]; ok {
		return t, true
	}
	return q.Type, q.Pairs
}

// stride returns the distance in bytes between consecutive samples of a channel.
func (q IQ) stride() int {
	n := q.Type.Size() * max(q.Channels, 1)
	if q.Pairs {
		n *= 2
	}
	return n
}

// Format validates the description, and returns the stream format of its frames.
func (q IQ) Format() (pipeline.Format, error) {
	element, _ := q.element()
	var err error
	switch {
	case !slices.Contains(elementTypes, element) || q.Pairs && element != q.Type:
		err = fmt.Errorf("samples of type %.40q (in pairs: %t) are not supported", q.Type, q.Pairs)
	case q.Channels < 0 || q.Channels > maxChannels:
		err = fmt.Errorf("%d channels: give 1 to %d", q.Channels, maxChannels)
	case q.Samples < 1 || q.Samples > gpuring.MaxSlotSize/q.stride():
		err = fmt.Errorf("%d samples a frame: give 1 to %d, which is 1 GiB", q.Samples, gpuring.MaxSlotSize/q.stride())
	case !(q.SampleRate >= 0 && q.SampleRate <= 1e13):
		err = fmt.Errorf("a sample rate of %g Hz: give 0 to 1e13", q.SampleRate)
	case !(math.Abs(q.Frequency) <= 1e15):
		err = fmt.Errorf("a frequency of %g Hz: the limit is 1e15", q.Frequency)
	}
	if err != nil {
		return pipeline.Format{}, fmt.Errorf("bad IQ stream: %w", err)
	}
	q.Channels = max(q.Channels, 1)
	f := pipeline.Format{Kind: IQKind, Type: q.Type, Shape: []int{q.Samples}, VariableRows: true, Attrs: q.attrs().Encode()}
	if q.Channels > 1 {
		f.Shape = append(f.Shape, q.Channels)
	}
	if q.Pairs {
		f.Shape = append(f.Shape, 2)
	}
	if q.SampleRate > 0 {
		f.Rate = rateOf(float64(q.Samples) / q.SampleRate)
	}
	return f.Complete()
}

// IQOf returns the description in the format of an IQ stream. It is the inverse of [IQ.Format].
func IQOf(f pipeline.Format) (IQ, error) {
	if f.Kind != IQKind || len(f.Shape) == 0 {
		return IQ{}, fmt.Errorf("%s is not an IQ stream", f)
	}
	q := IQ{Type: f.Type, Samples: f.Shape[0]}
	if err := q.attrs().Decode(f.Attrs); err != nil {
		return IQ{}, fmt.Errorf("%s: %w", f, err)
	}
	want, err := q.Format()
	if err != nil {
		return IQ{}, err
	}
	if !sameElements(f, want) {
		return IQ{}, fmt.Errorf("the frames are %s, but their attributes describe %s", f, want)
	}
	q.Channels = max(q.Channels, 1)
	return q, nil
}

// iqInput returns the input of a stage that takes an IQ stream, and its description.
func iqInput(env *pipeline.Env) (in pipeline.Input, q IQ, err error) {
	if in, err = stagekit.InputOfKind(env, IQKind, "an IQ stream, as from SigMF or VITA 49"); err == nil {
		q, err = IQOf(in.Format)
	}
	return in, q, err
}

func (q *IQ) attrs() stagekit.Attrs {
	return stagekit.Attrs{"pairs": &q.Pairs, "channels": &q.Channels, "sample_rate": &q.SampleRate, "frequency_hz": &q.Frequency}
}
