package radar

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

// loadExactly keeps every number as it is written.
func loadExactly(t *testing.T, name string) (m metaFile) {
	t.Helper()
	d := json.NewDecoder(bytes.NewReader(testenv.Must(os.ReadFile(name))))
	d.UseNumber()
	testenv.NoError(t, d.Decode(&m))
	return m
}

func wantSameMetadata(t *testing.T, in, out string) {
	t.Helper()
	got, want := loadExactly(t, out), loadExactly(t, in)
	for key, v := range want.Global {
		if got.Global[key] != v {
			t.Errorf("%s is %.80v, want %.80v", key, got.Global[key], v)
		}
	}
	for what, lists := range map[string][2][]object{"captures": {got.Captures, want.Captures}, "annotations": {got.Annotations, want.Annotations}} {
		if !slices.EqualFunc(lists[0], lists[1], func(a, b object) bool { return reflect.DeepEqual(a, b) }) {
			t.Errorf("got %d %s, want %d: %.400s", len(lists[0]), what, len(lists[1]), fmt.Sprint(lists[0]))
		}
	}
}

func TestSigMFKeepsItsOffsetAndEveryBitOfItsIndices(t *testing.T) {
	for name, meta := range map[string]string{
		"offset": `"core:offset": 50000}, "captures": [{"core:sample_start": 50000}, {"core:sample_start": 50004, "core:frequency": 2}],
			"annotations": [{"core:sample_start": 50005, "core:sample_count": 2}]`,
		"indices that ignore the offset": `"core:offset": 3}, "captures": [{"core:sample_start": 0}], "annotations": [{"core:sample_start": 4}]`,
		"a global index of nanoseconds":  `"x:id": 9007199254740993}, "captures": [{"core:sample_start": 0, "core:global_index": 1700000000123456789}]`,
		"64 bits": `"core:offset": 18446744073709551001}, "annotations": [{"core:sample_start": 18446744073709551003, "core:sample_count": 9007199254740993}],
			"captures": [{"core:sample_start": 18446744073709551001, "core:global_index": 18446744073709551615}]`,
		"part of a longer recording": `"core:offset": 100}, "captures": [{"core:sample_start": 100}, {"core:sample_start": 200, "core:frequency": 2}],
			"annotations": [{"core:sample_start": 5, "core:sample_count": 5}, {"core:sample_start": 90, "core:sample_count": 99}, {"core:sample_start": 300}]`,
	} {
		t.Run(name, func(t *testing.T) {
			in, out := pair(t, `{"global": {"core:datatype": "ru8", `+meta+`}`, []byte("0123456789")), outPath(t)
			into(t, ReadSigMF(in, FrameBytes(3)), WriteSigMF(out))
			wantSameMetadata(t, in, out)
		})
	}
}

// incompressible returns that many letters.
func incompressible(random *rand.Rand, n int) string {
	text := make([]byte, n)
	for i := range text {
		text[i] = 'a' + byte(random.IntN(26))
	}
	return string(text)
}

// annotated returns a recording with an annotation every ten samples, a capture every thousand, and one annotation over all.
func annotated(t *testing.T, annotations int) string {
	random := rand.New(rand.NewPCG(1, 2))
	m := metaFile{Global: object{"core:datatype": "ru8", "core:offset": 7}, Annotations: []object{{"core:sample_start": 7, "core:sample_count": 10 * annotations}}}
	for i := range annotations {
		m.Annotations = append(m.Annotations, object{"core:sample_start": 7 + 10*i, "core:sample_count": 10, "core:label": incompressible(random, 60)})
		if i%100 == 0 {
			m.Captures = append(m.Captures, object{"core:sample_start": 7 + 10*i, "core:frequency": 1 + i})
		}
	}
	return pair(t, string(testenv.Must(json.Marshal(m))), randomBytes(10*annotations))
}

func TestSigMFKeepsThousandsOfAnnotationsInOneFormat(t *testing.T) {
	in := annotated(t, 12000)
	frames, out := run(t, ReadSigMF(in, FrameBytes(250))), outPath(t)
	if len(frames.Formats) != 1 || len(frames.Frames) != 480 {
		t.Fatalf("%d frames in %d formats", len(frames.Frames), len(frames.Formats))
	}
	for _, frameBytes := range []int{250, 0} {
		into(t, ReadSigMF(in, FrameBytes(frameBytes)), WriteSigMF(out))
		wantSameMetadata(t, in, out)
	}

	// A consumer that joins for the last frame gets the annotations of that frame.
	into(t, &pipelinetest.Source{Format: frames.Format, Frames: frames.Frames[479:]}, WriteSigMF(out))
	m, _ := load(t, out)
	wantJSON(t, m.Captures, `[{"frequency":11901,"global_index":119757,"sample_start":7}]`)
	if wantJSON(t, m.Annotations[0], `{"sample_count":250,"sample_start":7}`); len(m.Annotations) != 26 {
		t.Errorf("%d annotations", len(m.Annotations))
	}
}

func TestEachPassOfALoopIsDatedAfterTheOneBefore(t *testing.T) {
	in, out := pair(t, `{"global": {"core:datatype": "ru8", "core:sample_rate": 10},
		"captures": [{"core:sample_start": 0, "core:datetime": "2024-05-06T07:08:09Z"}]}`, randomBytes(20)), outPath(t)
	into(t, ReadSigMF(in, Loop(), Frames(2)), WriteSigMF(out))
	if c := loadExactly(t, out).Captures; len(c) != 2 || c[0]["core:datetime"] != "2024-05-06T07:08:09Z" || c[1]["core:datetime"] != "2024-05-06T07:08:11.000000000Z" {
		t.Errorf("got %v", c)
	}
}

func TestOversizedMetadataFailsOnlyASigMFOutput(t *testing.T) {
	note := incompressible(rand.New(rand.NewPCG(1, 2)), 10<<20)
	in := pair(t, strings.Replace(hoppingMeta, `"core:frequency": 6`, `"core:frequency": 6, "x:note": "`+note+`"`, 1), []byte(hoppingData))
	wantError(t, pipelinetest.Into(t.Context(), ReadSigMF(in), WriteSigMF(outPath(t))), "cannot be sent with the stream")
	if got := joined(run(t, ReadSigMF(in))); string(got) != "0123456789" {
		t.Errorf("got %q", got)
	}
}
