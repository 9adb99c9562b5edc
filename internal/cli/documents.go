package cli

import (
	"bytes"
	"compress/gzip"
	"encoding/json"
	"io"

	"github.com/penstock-go/penstock/internal/stagekit/outfile"
)

// The kinds of documents that the commands write. Each may replace an earlier one of its kind, and nothing else.
var (
	reportKind = outfile.Kind{Name: "a report", Matches: hasKeys("frames", "bytes", "dropped")}
	factsKind  = outfile.Kind{Name: "doctor's facts", Matches: hasKeys("PenstockDoctorFacts")}
	graphKind  = outfile.Kind{Name: "a Mermaid graph", Matches: func(b []byte) bool { return bytes.HasPrefix(b, []byte("flowchart LR")) }}
	chartKind  = outfile.Kind{Name: "a benchmark's chart", Matches: func(b []byte) bool {
		return bytes.HasPrefix(b, []byte("<svg ")) && bytes.Contains(b, []byte(">"+chartTitle))
	}}
	profileKind = outfile.Kind{Name: "a CPU profile", Matches: isCPUProfile}
)

const chartTitle = "Penstock into "

func hasKeys(keys ...string) func([]byte) bool {
	return func(contents []byte) bool {
		var object map[string]json.RawMessage
		err := json.Unmarshal(contents, &object)
		for _, key := range keys {
			if object[key] == nil {
				return false
			}
		}
		return err == nil
	}
}

// isCPUProfile looks in pprof's table of strings for the sample's type and unit.
func isCPUProfile(contents []byte) bool {
	unzipped, err := gzip.NewReader(bytes.NewReader(contents))
	if err != nil {
		return false
	}
	profile, err := io.ReadAll(io.LimitReader(unzipped, 64<<20))
	return err == nil && bytes.Contains(profile, []byte("2\x03cpu2\x0bnanoseconds"))
}
