package process

import (
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// After adds the stages after a node, and returns the last.
func (c Chain) After(node *pipeline.Node) *pipeline.Node { return c.AfterEach(c.ForStream(node)) }

// Each adds a set of streams to the pipeline, and the stages after it. Those before the first batch run for each stream,
// and the rest run once. It returns the last node.
func (c Chain) Each(p *pipeline.Pipeline, set pipeline.SourceSet) *pipeline.Node {
	return c.AfterEach(p.Each(set, c.ForStream))
}

// ForStream adds the stages that run for each stream of a set. With AfterEach, it is for a caller that has stages of
// its own to add to each stream.
func (c Chain) ForStream(source *pipeline.Node) *pipeline.Node {
	if c.decode != nil {
		compressed := func(in pipeline.Input) bool { return stagekit.IsCompressed(&in.Format) }
		if source = source.ThenIf(compressed, c.decode); c.Slots > 0 && c.lastRing < 0 {
			source.Slots(c.Slots)
		}
	}
	return c.then(source, 0, c.firstBatch())
}

// AfterEach adds the stages that take all the streams of a set: the first batch, and those after it.
func (c Chain) AfterEach(each *pipeline.Node) *pipeline.Node {
	return c.then(each, c.firstBatch(), len(c.Stages))
}

// Batches reports whether one of the stages is a batch.
func (c Chain) Batches() bool { return len(c.batches) > 0 }

func (c Chain) firstBatch() int {
	if c.Batches() {
		return c.batches[0]
	}
	return len(c.Stages)
}

// then adds c.Stages[from:to].
func (c Chain) then(node *pipeline.Node, from, to int) *pipeline.Node {
	for i := from; i < to; i++ {
		if node = node.Then(c.Stages[i]); c.Slots > 0 && i == c.lastRing {
			node.Slots(c.Slots)
		}
	}
	return node
}
