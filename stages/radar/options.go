package radar

import (
	"fmt"

	"github.com/penstock-go/penstock/gpu"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// A SourceOption configures [ReadADC], [ReadSigMF] or [Pattern].
type SourceOption func(*sourceConfig)

type sourceConfig struct {
	stagekit.SourceOptions
	frameBytes     int
	keepIncomplete bool
	source         string // the name of the source's constructor
}

// InMemory sets where the source's ring is allocated. The default is host memory. A GPU copies fastest from pinned
// memory.
func InMemory(m gpu.Memory) SourceOption { return func(c *sourceConfig) { c.Memory = m } }

// Slots sets the number of slots in the source's ring. The default depends on the frame size.
func Slots(n int) SourceOption { return func(c *sourceConfig) { c.Slots = n } }

// Loop makes a reader start again at the end of its input. The input must be seekable.
func Loop() SourceOption { return func(c *sourceConfig) { c.Loop = true } }

// Frames ends the source after n frames. With 0 there is no limit.
func Frames(n uint64) SourceOption { return func(c *sourceConfig) { c.Frames = n } }

// FrameBytes sets the size of the frames that [ReadSigMF] sends. It must be a whole number of samples.
func FrameBytes(n int) SourceOption { return func(c *sourceConfig) { c.frameBytes = n } }

// KeepIncomplete makes [ReadADC] send frames that are missing packets. The gaps are filled with zeros, and the frame is
// marked [pipeline.Incomplete]. By default such a frame is dropped, with the cause "incomplete".
func KeepIncomplete() SourceOption { return func(c *sourceConfig) { c.keepIncomplete = true } }

func (c *sourceConfig) newOutput(env *pipeline.Env, format pipeline.Format) (*pipeline.Output, error) {
	switch {
	case c.frameBytes != 0 && c.source != "ReadSigMF":
		return nil, fmt.Errorf("%s takes no FrameBytes(%d): the profile sets the size of its frames", c.source, c.frameBytes)
	case c.keepIncomplete && c.source != "ReadADC":
		return nil, fmt.Errorf("%s takes no KeepIncomplete: it has no packets to lose", c.source)
	}
	if err := c.RequireHostMemory(); err != nil {
		return nil, err
	}
	return env.NewOutput(c.OutputConfig(format, c.source != "Pattern"))
}
