package cli

import "github.com/spf13/pflag"

// sensorInputs are the inputs that arrive as packets.
var sensorInputs []input

// sensorFlags say how to read a sensor's packets.
type sensorFlags struct{}

func (f *sensorFlags) register(*pflag.FlagSet) {}
