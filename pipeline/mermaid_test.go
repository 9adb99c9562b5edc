package pipeline_test

import (
	"context"
	"testing"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/driver/cuda/cudatest"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func TestMermaidShowsMemoryAndCopies(t *testing.T) {
	device := cudatest.Install(t).Device(t)
	ignore := pipeline.SinkFunc(func(context.Context, pipeline.Frame) error { return nil })
	stage := func(open func(*pipeline.Env, pipeline.Input) (*pipeline.Output, error)) pipeline.Processor {
		return pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
			_, err := open(env, env.Inputs()[0])
			return pipeline.Handler(ignore), err
		})
	}
	p := pipeline.New("test")
	source := p.From(&pipelinetest.Source{Format: pipeline.Format{Shape: []int{2, 1024}}, Slots: 4})
	source.Then(stage(func(env *pipeline.Env, in pipeline.Input) (*pipeline.Output, error) {
		return env.NewOutput(pipeline.OutputConfig{Format: in.Format, Memory: device.Memory(), Slots: 2})
	})).Named("up").Then(stage((*pipeline.Env).Passthrough)).Named("pass").To(ignore)
	source.Then(stage(func(env *pipeline.Env, in pipeline.Input) (*pipeline.Output, error) {
		env.NoteCopy(in.Memory, gpu.Host)
		return env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 1}, Slots: 1})
	})).Named("a\"]\n<b>`").To(ignore)

	before := p.Mermaid()
	if err := p.Run(t.Context()); err != nil {
		t.Fatal(err)
	}
	if want := `flowchart LR
  s0["feed"]
  s1["up"]
  s2["pass"]
  s3["sink"]
  s4["a#34;]#10;#60;b#62;#96;"]
  s5["sink"]
  s0 --> s1
  s0 --> s4
  s1 --> s2
  s2 --> s3
  s4 --> s5
`; before != want {
		t.Errorf("before Run:\n%s\nwant:\n%s", before, want)
	}
	if want := `flowchart LR
  s0["feed<br>ring: 4 × 2 KiB"]
  s1["up<br>ring: 2 × 2 KiB<br>copy: host → gpu:0"]
  s2["pass<br>no copy"]
  s3["sink"]
  s4["a#34;]#10;#60;b#62;#96;<br>ring: 1 × 1 B<br>copy: host → host"]
  s5["sink#35;2"]
  s0 -->|"uint8[2×1024]<br>in host"| s1
  s0 -->|"uint8[2×1024]<br>in host"| s4
  s1 ==>|"uint8[2×1024]<br>in gpu:0"| s2
  s2 ==>|"uint8[2×1024]<br>in gpu:0"| s3
  s4 -->|"uint8[1]<br>in host"| s5
  classDef copies stroke:#d9480f,stroke-width:3px
  class s1,s4 copies
`; p.Mermaid() != want {
		t.Errorf("after Run:\n%s\nwant:\n%s", p.Mermaid(), want)
	}
}
