package video_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages/video"
)

// ParseLayout accepts ffmpeg's names for pixel formats.
func ExampleParseLayout() {
	layout, err := video.ParseLayout("1920x1080:yuv420p10le:bt709:fps=50")
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(layout.Pixels, layout.Depth, layout.Matrix, layout.Rate.Num)
	// Output: yuv420 10 bt709 50
}

// A source of your own passes the layout's format to Env.NewOutput. A later stage gets the layout back with LayoutOf.
func ExampleLayout_Format() {
	format, err := video.Layout{Width: 1920, Height: 1080, Pixels: video.UYVY}.Format()
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(format.Shape, format.Size)

	layout, err := video.LayoutOf(format)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println(layout)
	// Output:
	// [1080 1920 2] 4147200
	// 1920x1080:uyvy
}

// Capture times follow the frame rate in the header.
func ExampleReadY4M() {
	file := strings.NewReader("YUV4MPEG2 W2 H1 F25:1 Cmono\nFRAME\nabFRAME\ncd")

	p := pipeline.New("example")
	p.From(video.ReadY4M(file)).
		To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			fmt.Printf("%s at %d ms\n", f.Data().Bytes(), f.Captured().UnixMilli())
			return nil
		}))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Output:
	// ab at 0 ms
	// cd at 40 ms
}

// A packed frame (Cb Y Cr Y) is written as planes (Y Y, Cb, Cr).
func ExampleWriteY4M() {
	layout := video.Layout{Width: 2, Height: 1, Pixels: video.UYVY, Scan: video.Progressive, Rate: pipeline.Rate{Num: 25, Den: 1}}

	p := pipeline.New("example")
	p.From(video.ReadRaw(strings.NewReader("uYvY"), layout)).To(video.WriteY4M(os.Stdout))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Output:
	// YUV4MPEG2 W2 H1 F25:1 Ip A0:0 C422
	// FRAME
	// YYuv
}

// The second of the test pattern's eight bars is 75% yellow.
func ExampleRGB() {
	layout := video.Layout{Width: 640, Height: 360, Pixels: video.V210}

	p := pipeline.New("example")
	p.From(video.Pattern(layout, video.Frames(1))).
		Then(video.RGB()).
		To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			const x, y = 120, 100
			fmt.Printf("%d\n", f.Data().Bytes()[3*(y*640+x):][:3])
			return nil
		}))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Output: [191 191 0]
}

// Colour bars become a model's input. With stages.ToGPU before it, Tensor would run as one GPU kernel.
func ExampleTensor() {
	layout := video.Layout{Width: 640, Height: 360, Pixels: video.NV12}
	imageNet := video.Normalize([3]float64{0.485, 0.456, 0.406}, [3]float64{0.229, 0.224, 0.225})

	p := pipeline.New("example")
	p.From(video.Pattern(layout, video.Frames(1))).
		Then(video.Tensor(pipeline.Float16, video.Resize(224, 224), imageNet)).
		To(pipeline.SinkFunc(func(_ context.Context, f pipeline.Frame) error {
			fmt.Println(f.Data().Len()/2, "values") // 3 × 224 × 224
			return nil
		}))
	if err := p.Run(context.Background()); err != nil {
		log.Fatal(err)
	}
	// Output: 150528 values
}
