package stages_test

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

func ExamplePattern() {
	p := pipeline.New("example")
	frames := p.From(stages.Pattern(stages.PatternConfig{FrameBytes: 1024, Frames: 3, First: 10, Verifiable: true}))
	frames.To(stages.Verify()) // Run fails if any byte is wrong
	frames.To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		fmt.Printf("frame %d: %d bytes\n", f.Sequence(), f.Data().Len())
		return nil
	}))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Output:
	// frame 10: 1024 bytes
	// frame 11: 1024 bytes
	// frame 12: 1024 bytes
}

// Ten frames in batches of four. The last batch is sent with two, because the input ends.
func ExampleBatch() {
	p := pipeline.New("example")
	p.From(stages.Pattern(stages.PatternConfig{FrameBytes: 100, Frames: 10})).
		Then(stages.Batch(4, 0)).
		To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			fmt.Printf("%d frames, starting with frame %d\n", f.Data().Len()/100, f.Sequence())
			return nil
		}))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Output:
	// 4 frames, starting with frame 0
	// 4 frames, starting with frame 4
	// 2 frames, starting with frame 8
}

// Each radar frame is joined with the picture that was captured nearest to it, if there is one within 20 ms.
func ExampleAlign() {
	// sensor is a source with a frame at each of these milliseconds.
	sensor := func(name string, milliseconds ...int64) pipeline.Source {
		source := &pipelinetest.Source{}
		for _, ms := range milliseconds {
			frame := pipelinetest.Frame{Data: fmt.Appendf(nil, "%s at %d ms", name, ms), Captured: time.UnixMilli(ms)}
			source.Frames = append(source.Frames, frame)
		}
		return source
	}
	p := pipeline.New("example")
	radar := p.From(sensor("radar", 100, 150, 200))
	camera := p.From(sensor("picture", 95, 128, 161))

	align := stages.Align(stages.AlignConfig{Tolerance: 20 * time.Millisecond})
	p.Join(align, radar, camera).To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
		echo, _, _ := stages.Part(f, 0) // the first input is always there
		if picture, _, ok := stages.Part(f, 1); ok {
			fmt.Printf("%s: %s\n", echo.Bytes(), picture.Bytes())
		} else {
			fmt.Printf("%s: no picture\n", echo.Bytes())
		}
		return nil
	}))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println("dropped:", p.Dropped())
	// Output:
	// radar at 100 ms: picture at 95 ms
	// radar at 150 ms: picture at 161 ms
	// radar at 200 ms: no picture
	// dropped: map[unmatched:1]
}

// A stage after Align, in this process or in a subscriber, finds out when it opens what the parts hold.
func ExamplePartFormats() {
	radar := pipelinetest.Feed(pipeline.Format{Type: pipeline.Int16, Shape: []int{64, 128}})
	camera := pipelinetest.Feed(pipeline.Format{Type: pipeline.Uint8, Shape: []int{360, 640}})
	aligned, err := pipelinetest.Join(context.Background(), stages.Align(stages.AlignConfig{}), radar, camera)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(stages.PartFormats(aligned.Format)) // in a stage, pass env.Inputs()[0].Format
	// Output: [int16[64×128] uint8[360×640]] <nil>
}

func ExampleWriteRaw() {
	var file bytes.Buffer
	p := pipeline.New("example")
	p.From(pipelinetest.Feed(pipeline.Format{}, []byte("abc"), []byte("def"))).To(stages.WriteRaw(&file))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	fmt.Println(file.String())
	// Output: abcdef
}

// Five frames of 16 bytes become a file that numpy.load reads as a 5 × 16 array.
func ExampleWriteNPY() {
	file, err := os.CreateTemp("", "*.npy")
	if err != nil {
		log.Panic(err)
	}
	defer os.Remove(file.Name())
	defer file.Close()

	p := pipeline.New("example")
	p.From(stages.Pattern(stages.PatternConfig{FrameBytes: 16, Frames: 5})).To(stages.WriteNPY(file))
	if err := p.Run(context.Background()); err != nil {
		log.Panic(err)
	}

	written, err := os.ReadFile(file.Name())
	if err != nil {
		log.Panic(err)
	}
	header, _, _ := bytes.Cut(written[10:], []byte("\n"))
	fmt.Printf("%s\n", header)
	// Output: {'descr': '|u1', 'fortran_order': False, 'shape': (5, 16), }
}
