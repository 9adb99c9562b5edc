// Custom-kernel runs an edge-detection CUDA kernel on video, saves the result as a PNG, and prints the pipeline's graph.
//
//	go run ./examples/custom-kernel edges.png [clip.y4m]
//
// Without a clip it uses a test pattern. Without a GPU it runs a Go version of the kernel.
package main

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"log"
	"os"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/stages"
	"github.com/penstock-go/penstock/stages/video"
)

// PTX needs only the driver. To compile at run time instead, embed edges.cu and set KernelConfig.CUDA.
//
//go:embed edges.ptx
var ptx string

// plan checks the input's format before the first frame, and returns the kernel's output format and arguments.
func plan(in pipeline.Format) (stages.KernelPlan, error) {
	l, err := video.LayoutOf(in)
	if err != nil {
		return stages.KernelPlan{}, err
	}
	if l.Depth != 8 || l.Stride != 0 || l.Pixels != video.YUV420 && l.Pixels != video.YUV422 && l.Pixels != video.YUV444 {
		return stages.KernelPlan{}, errors.New("it needs 8-bit planar YUV, with no padding")
	}
	out, err := video.Layout{Width: l.Width, Height: l.Height, Pixels: video.Mono, Range: video.Full, Rate: l.Rate}.Format()
	return stages.KernelPlan{
		Output: out,
		Args:   []gpu.Arg{gpu.Int32(int32(l.Width))},
		Host:   func(out, in []byte) error { edges(out, in, l.Width); return nil },
	}, err
}

// edges is the Go version of the kernel in edges.cu.
func edges(out, in []byte, width int) {
	for i := range out {
		sum := 0
		if i%width > 0 {
			sum += int(max(in[i], in[i-1]) - min(in[i], in[i-1]))
		}
		if i >= width {
			sum += int(max(in[i], in[i-width]) - min(in[i], in[i-width]))
		}
		out[i] = byte(min(4*sum, 255))
	}
}

func run(ctx context.Context, source pipeline.Source, output string) error {
	p := pipeline.New("custom-kernel")
	frames := p.From(source)
	if _, err := gpu.Open(0); err == nil {
		frames = frames.Then(stages.ToGPU(0))
	} else {
		log.Printf("running on the host: %v", err)
	}
	frames.Then(stages.Kernel(stages.KernelConfig{Name: "edges", PTX: ptx, Plan: plan})).
		Then(stages.ToHost()).
		To(video.WritePNG(output))
	if err := p.Run(ctx); err != nil {
		return err
	}
	fmt.Print(p.Mermaid())
	return nil
}

func main() {
	if len(os.Args) < 2 || len(os.Args) > 3 {
		log.Fatal("usage: custom-kernel OUT.png [CLIP.y4m]")
	}
	source := video.Pattern(video.Layout{Width: 1280, Height: 720, Pixels: video.YUV420}, video.Frames(100))
	if len(os.Args) == 3 {
		clip, err := os.Open(os.Args[2])
		if err != nil {
			log.Fatal(err)
		}
		source = video.ReadY4M(clip)
	}
	if err := run(context.Background(), source, os.Args[1]); err != nil {
		log.Fatal(err)
	}
}
