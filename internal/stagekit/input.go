// Package stagekit holds what the built-in stages share: checks of their inputs, and writing files that survive a fault.
package stagekit

import (
	"fmt"

	"github.com/penstock-go/penstock/pipeline"
)

// SoleInput returns the input of a stage that takes only one.
func SoleInput(env *pipeline.Env) (pipeline.Input, error) {
	if n := len(env.Inputs()); n != 1 {
		return pipeline.Input{}, fmt.Errorf("it takes one input, not %d: add it with Then", n)
	}
	return env.Inputs()[0], nil
}

// OnHost refuses an input that the CPU cannot read.
func OnHost(in pipeline.Input) error {
	if in.Memory.OnDevice() {
		return in.Mismatch("host memory (put stages.ToHost before it)")
	}
	return nil
}
