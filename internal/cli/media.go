package cli

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/pflag"

	"github.com/penstock-go/penstock/pipeline"
)

// An input is one kind of thing that the producer reads.
type input struct {
	usage, help string
	matches     func(p *producer, arg string) bool
	// open makes a source that honours --frames, --slots and --loop, and puts its frames in
	// p.sourceMemory() or on p.gpu.
	open func(p *producer, arg string) (pipeline.Source, error)
}

// inputs is searched in order. The last takes anything.
var inputs = append(sensorInputs, []input{
	{"pattern", "a test pattern", func(_ *producer, arg string) bool { return isPattern(arg) }, openPattern},
	{"clip.y4m, -", "Y4M video, from a file or standard input", func(*producer, string) bool { return true }, openY4M},
}...)

// inputFlags holds the flags that belong to particular inputs.
type inputFlags struct {
	sensorFlags
	radarCfg string
}

func (f *inputFlags) register(fs *pflag.FlagSet) {
	fs.StringVar(&f.radarCfg, "radar-cfg", "", "the TI mmWave .cfg `FILE` that the radar ran with")
	f.sensorFlags.register(fs)
}

// An output is one kind of file that the consumer writes.
type output struct {
	extension, help string
	// open makes a sink that takes host memory. It gets its files from c.create.
	open func(c *consumer, path string) (pipeline.Sink, error)
}

var outputs = []output{
	{".y4m", "Y4M video", writeY4M},
	{".raw", "the frames' bytes, joined", writeRaw},
}

// outputFlags holds the flags that belong to particular outputs and processors.
type outputFlags struct{}

func (f *outputFlags) register(*pflag.FlagSet) {}

// A processor is a stage that --process can name, as NAME or NAME:ARGUMENT.
type processor struct {
	name, help string
	open       func(c *consumer, argument string) (pipeline.Processor, error)
}

var processors = []processor{}

func hasExtension(path string, extensions ...string) bool {
	return slices.Contains(extensions, strings.ToLower(filepath.Ext(path)))
}

func (p *producer) openInput(arg string) (pipeline.Source, error) {
	i := slices.IndexFunc(inputs, func(in input) bool { return in.matches(p, arg) })
	return inputs[i].open(p, arg)
}

func (c *consumer) openProcessors() (opened []pipeline.Processor, err error) {
	for _, text := range c.process {
		name, argument, _ := strings.Cut(strings.TrimSpace(text), ":")
		i := slices.IndexFunc(processors, func(p processor) bool { return strings.EqualFold(p.name, name) })
		if i < 0 {
			return nil, usageError("--process: there is no stage %q%s", name, strings.TrimRight(describeProcessors(), "\n"))
		}
		p, err := processors[i].open(c, argument)
		if err != nil {
			return nil, err
		}
		opened = append(opened, p)
	}
	return opened, nil
}

func helpLine(term, help string) string { return fmt.Sprintf("  %-22s %s\n", term, help) }

func describeInputs() (text string) {
	for _, in := range slices.Backward(inputs) {
		text += helpLine(in.usage, in.help)
	}
	return text
}

func describeOutputs() (text string) {
	for _, out := range outputs {
		text += helpLine("out"+out.extension, out.help)
	}
	return text + helpLine("-", "standard output: Y4M for video, else the frames' bytes")
}

func describeProcessors() string {
	text := "\nThe stages for --process:\n"
	for _, p := range processors {
		text += helpLine(p.name, p.help)
	}
	return text
}
