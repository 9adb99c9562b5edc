package bridge

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/penstock-go/penstock/internal/cli/consume"
	"github.com/penstock-go/penstock/internal/cli/produce"
	"github.com/penstock-go/penstock/internal/config"
	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

// A frontEnds is one option, as each front end writes it.
type frontEnds struct {
	option        *config.Option
	flag, keyword string
	inGo          any // a stages.PublishOption, a stages.SubscribeOption, or both; nil if Go cannot express the value
}

// errors returns what each front end says about the value. There is no NATS server, so a value that is accepted gives
// no error or another kind of error.
func (c frontEnds) errors(t *testing.T) map[config.Syntax]error {
	consumer := slices.Contains(subscribeOptions, c.option)
	cmd, options := produce.Command("producer"), publishOptions
	if consumer {
		cmd, options = consume.Command("consumer"), subscribeOptions
	}
	errs := map[config.Syntax]error{
		config.Flags:    cmd.ParseFlags([]string{config.Flags.Name(c.option), c.flag}),
		config.Keywords: new(end).parse("s", []string{config.Keywords.Name(c.option) + "=" + c.keyword}, options),
	}
	if o, ok := c.inGo.(stages.SubscribeOption); ok {
		errs[config.Go] = pipelinetest.Into(t.Context(), stages.Subscribe(nil, "s", o), &pipelinetest.Recording{})
	} else if o, ok := c.inGo.(stages.PublishOption); ok {
		errs[config.Go] = pipelinetest.Into(t.Context(), pipelinetest.Feed(pipeline.Format{Size: 1}, []byte{1}), stages.Publish(nil, "s", o))
	}
	return errs
}

func TestEveryFrontEndRefusesTheSameValues(t *testing.T) {
	for _, c := range []frontEnds{
		{config.TrafficClass, "256", "256", stages.TrafficClass(256)},
		{config.TrafficClass, "-1", "-1", stages.TrafficClass(-1)},
		{config.TrafficClass, "1.5", "1.5", nil},
		{config.ServiceLevel, "16", "16", stages.ServiceLevel(16)},
		{config.PKey, "0x8000", "32768", stages.PKey(0x8000)},
		{config.PKey, "0x10001", "65537", stages.PKey(0x10001)},
		{config.RDMAMode, "host", "host", stages.RDMAMode("host")},
		{config.GIDIndex, "65536", "65536", stages.GIDIndex(65536)},
		{config.GIDIndex, "-1", "-1", stages.GIDIndex(-1)},
		{config.Connections, "33", "33", stages.Connections(33)},
		{config.Connections, "0", "0", nil},
		{config.Slots, "4097", "4097", stages.Slots(4097)},
		{config.Slots, "-1", "-1", stages.Slots(-1)},
		{config.Slots, "0", "0", nil},
		{config.Link, "udp", "udp", stages.OverLink("udp")},
		{config.Require, "zero-copy,speed", "speed", nil},
		{config.Timeout, "-1s", "-1", stages.Timeout(-time.Second)},
		{config.Timeout, "5", "NaN", nil},
		{config.Frames, "0", "-1", nil},
		{config.Wait, "1025", "1025", stages.WaitFor(1025)},
		{config.Wait, "-1", "-1", stages.WaitFor(-1)},
		{config.Grace, "0s", "0", stages.Grace(0)},
		{config.Grace, "61m", "3660", stages.Grace(61 * time.Minute)},
		{config.Policy, "newest", "newest", nil},
		{config.Group, "a b", "a b", stages.Group("a b")},
	} {
		for syntax, err := range c.errors(t) {
			if e, ok := errors.AsType[*config.Error](err); !ok || e.Option != c.option || e.Syntax != syntax {
				t.Errorf("%s, for %s: got %v", syntax.Name(c.option), c.flag, err)
			}
		}
	}
}

func TestEveryFrontEndAcceptsTheSameValues(t *testing.T) {
	for _, c := range []frontEnds{
		{config.TrafficClass, "0xff", "255", stages.TrafficClass(255)},
		{config.ServiceLevel, "15", "15", stages.ServiceLevel(15)},
		{config.PKey, "0x8001", "32769", stages.PKey(0x8001)},
		{config.RDMAMode, "Staged", "direct", stages.RDMAMode("auto")},
		{config.GIDIndex, "0", "0", stages.GIDIndex(0)},
		{config.Connections, "32", "32", stages.Connections(32)},
		{config.Slots, "4096", "4096", stages.Slots(4096)},
		{config.Slots, "1", "1", stages.Slots(0)}, // Go's way to ask for the default
		{config.Link, "TCP", "TCP", stages.OverLink("TCP")},
		{config.Link, "auto", "auto", stages.OverLink("auto")},
		{config.Timeout, "0", "0.5", stages.Timeout(0)},
		{config.Wait, "0", "0", stages.WaitFor(0)},
		{config.Grace, "1h", "3600", stages.Grace(time.Hour)},
		{config.Group, "a.b", "a.b", stages.Group("")},
	} {
		for syntax, err := range c.errors(t) {
			if err != nil && (syntax != config.Go || !strings.Contains(err.Error(), "the NATS connection is nil")) {
				t.Errorf("%s, for %s: got %v", syntax.Name(c.option), c.flag, err)
			}
		}
	}
}

func TestOnlyAFlagTakesAnEmptyChoiceForTheDefault(t *testing.T) {
	for _, o := range []*config.Option{config.Require, config.Link, config.Policy} {
		if errs := (frontEnds{option: o}).errors(t); errs[config.Flags] != nil || errs[config.Keywords] == nil {
			t.Errorf("an empty %s: got %v", o.Name, errs)
		}
	}
	testenv.NoError(t, produce.Command("producer").ParseFlags([]string{"--protocol=", "--radar-order=", "--radar-encoding="}))
}

func TestEachFrontEndNamesAnOptionInItsOwnSyntax(t *testing.T) {
	const advice = ": give a whole number from 0 to 255"
	errs := frontEnds{config.TrafficClass, "300", "300", stages.TrafficClass(300)}.errors(t)
	for syntax, want := range map[config.Syntax]string{
		config.Go: "stages.TrafficClass(300)", config.Flags: "--traffic-class 300", config.Keywords: "traffic_class=300",
	} {
		if !strings.HasSuffix(fmt.Sprint(errs[syntax]), want+advice) {
			t.Errorf("got %v, want %s", errs[syntax], want+advice)
		}
	}
}

func TestPythonHasAKeywordForEveryOption(t *testing.T) {
	for file, options := range map[string][]*config.Option{"_publish.py": publishOptions, "_subscribe.py": subscribeOptions} {
		var source []byte
		for _, name := range []string{"_end.py", file} {
			source = append(source, testenv.Must(os.ReadFile(filepath.Join(testenv.ModuleRoot(t), "python", "src", "penstock", name)))...)
		}
		for _, o := range options {
			if name := config.Keywords.Name(o); !regexp.MustCompile(`(?m)^    ` + name + `s?: `).Match(source) { // attr is attrs
				t.Errorf("%s and _end.py have no keyword %s", file, name)
			}
		}
	}
}
