package stages_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
	"github.com/penstock-go/penstock/stages"
)

// wantNPZ has NumPy load an archive as z, with its JSON lines as lines, and compares what a program prints.
func wantNPZ(t *testing.T, path, program, want string) {
	t.Helper()
	got := testenv.NumPy(t, `z = np.load(sys.argv[1], allow_pickle=False)
assert z.zip.testzip() is None
lines = [json.loads(line) for line in z["frames/json"].tobytes().splitlines()]
def show(*names):
    for name in names: print(name, z[name].dtype, z[name].tolist())
`+program, path)
	if want = strings.TrimSpace(want); got != want {
		t.Errorf("NumPy says\n%s\nwant\n%s", got, want)
	}
	if left := testenv.Must(os.ReadDir(filepath.Dir(path))); len(left) != 1 {
		t.Errorf("the folder holds %v", left)
	}
}

func npzPath(t *testing.T) string { return filepath.Join(t.TempDir(), "out.npz") }

func TestNPZKeepsPartsRowsAndHeaders(t *testing.T) {
	t.Parallel()
	path := npzPath(t)
	testenv.NoError(t, pipelinetest.Into(t.Context(), results(), stages.WriteNPZ(path)))
	wantNPZ(t, path, `show(*sorted(set(z) - {"frames/json", "frames/epoch"}))
print([line.get("metadata") for line in lines], [p["name"] for p in lines[0]["format"]["parts"]], "format" in lines[1])`, `
boxes int16 [[1, 2], [-3, 4]]
frames/captured_ns int64 [1500000000, 2000000000]
frames/flags uint32 [0, 65537]
frames/sequence uint64 [4, 6]
mask uint8 [[[1, 0], [0, 1]]]
rows/boxes int32 [2, 0]
rows/mask int32 [2, -1]
rows/score int32 [1, 1]
score float32 [[0.5], [0.25]]
[{'model': 'v8'}, None] ['boxes', 'mask', 'score'] False`)
}

func TestNPZTakesEveryTypeAndName(t *testing.T) {
	t.Parallel()
	in, path := &pipelinetest.Source{Frames: []pipelinetest.Frame{{Parts: map[string][]byte{}}}}, npzPath(t)
	add := func(f pipeline.Format, data []byte) {
		if f.Shape == nil {
			f.Size = len(data)
		}
		in.Format.Parts, in.Frames[0].Parts[f.Name] = append(in.Format.Parts, f), data
	}
	add(pipeline.Format{Name: "..", Type: pipeline.BFloat16}, littleEndian[uint16](0x4049, 0xff80))
	add(pipeline.Format{Name: "rows", Type: pipeline.Float16}, littleEndian[uint16](0xc100))
	add(pipeline.Format{Name: "frames", Type: pipeline.ComplexInt16}, littleEndian[int16](1, -2))
	add(pipeline.Format{Name: "größe", Type: pipeline.Complex64}, littleEndian[complex64](1+2i))
	add(pipeline.Format{Name: "2", Type: pipeline.Bool}, []byte{1, 0})
	add(pipeline.Format{Name: "transposed", Shape: []int{2, 2}, Strides: []int{1, 2}}, []byte{1, 2, 3, 4})
	add(pipeline.Format{Name: "iq", Kind: "iq", Type: pipeline.Int8}, []byte{1, 255})
	testenv.NoError(t, pipelinetest.Into(t.Context(), in, stages.WriteNPZ(path)))
	wantNPZ(t, path, `sys.stdout.reconfigure(encoding="utf-8"); show(*[name for name in z if "/" not in name])`, `
.. float32 [[3.140625, -inf]]
rows float16 [[-2.5]]
frames int16 [[[1, -2]]]
größe complex64 [[(1+2j)]]
2 bool [[True, False]]
transposed uint8 [[[1, 3], [2, 4]]]
iq int8 [1, -1]`)
}

func TestNPZGoesOnAcrossChangesOfFormat(t *testing.T) {
	t.Parallel()
	parts := func(parts ...pipeline.Format) pipeline.Format { return pipeline.Format{Parts: parts} }
	frame := func(values map[string][]byte, order ...string) func(pipeline.Draft) error {
		return func(d pipeline.Draft) error {
			var lengths []int
			for _, name := range order {
				lengths = append(lengths, copy(d.Part(name).Bytes(), values[name]))
			}
			return d.SendParts(lengths...)
		}
	}
	type v = map[string][]byte
	radar, cam, wide := pipeline.Format{Name: "radar", Size: 2}, pipeline.Format{Name: "cam", Shape: []int{1, 2}}, pipeline.Format{Name: "cam", Shape: []int{1, 3}}
	path := npzPath(t)
	testenv.NoError(t, runInto(t, stages.WriteNPZ(path), inTurn(
		sending(parts(pipeline.Format{Name: "unused", Size: 1}), 0),
		sending(parts(radar), 0, frame(v{"radar": {1, 2}}, "radar")),
		sending(parts(radar, cam), 1, frame(v{"radar": {3}, "cam": {10, 11}}, "radar", "cam")), // short, though it does not declare that
		sending(parts(wide), 2, frame(v{"cam": {20, 21, 22}}, "cam")),
		sending(pipeline.Format{Parts: []pipeline.Format{cam}, Metadata: map[string]int{"note": 9}}, 3, func(d pipeline.Draft) error {
			return errors.Join(d.SetNamedMetadata("note", []byte("back")), frame(v{"cam": {12, 13}}, "cam")(d))
		}),
	)))
	wantNPZ(t, path, `show(*[name for name in z if not name.startswith("frames/")], "frames/epoch"); print(lines[3]["stream"], lines[3]["metadata"])`, `
radar uint8 [1, 2, 3]
rows/radar int32 [2, 1, -1, -1]
cam uint8 [[[10, 11]], [[12, 13]]]
rows/cam int32 [-1, 1, -1, 1]
2/cam uint8 [[[20, 21, 22]]]
2/rows/cam int32 [-1, -1, 1, -1]
frames/epoch uint64 [9, 9, 9, 9]
cam {'note': 'back'}`)
}

func TestNPZPacksTheFramesBeforeAFailure(t *testing.T) {
	t.Parallel()
	path, in := npzPath(t), results()
	in.Frames[1].Parts["boxes"], in.Frames[1].Parts["mask"] = littleEndian[int16](5, 6), []byte{1}
	refused(t, pipelinetest.Into(t.Context(), in, stages.WriteNPZ(path)), "after 1 whole frames: frame 6 has 1 bytes of mask: uint8[2×2], which end within a row")
	wantNPZ(t, path, `show("boxes", "rows/boxes", "frames/sequence")`, "boxes int16 [[1, 2], [-3, 4]]\nrows/boxes int32 [2]\nframes/sequence uint64 [4]")
}

// A process that is killed leaves the files as they are at that moment.
func TestNPZHasEachFrameOnDiskAtOnce(t *testing.T) {
	t.Parallel()
	path, snapshot := npzPath(t), t.TempDir()
	testenv.NoError(t, os.WriteFile(path, []byte("old"), 0o666))
	testenv.NoError(t, runInto(t, stages.WriteNPZ(path), pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out := testenv.Must(env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 2}}))
		err := errors.Join(withData([]byte{1, 2})(testenv.Must(out.Claim(ctx))), out.Flush(ctx))
		return errors.Join(err, os.CopyFS(snapshot, os.DirFS(filepath.Dir(path))))
	})))
	const program = `print(open(sys.argv[1]).read(), *[np.load(f"{sys.argv[1]}.part/{name}.npy").tolist() for name in ("data", "rows/data", "frames/sequence")])`
	left := filepath.Join(snapshot, "out.npz")
	if got := testenv.NumPy(t, program, left); got != "old [[1, 2]] [2] [0]" {
		t.Errorf("NumPy says %s", got)
	}
	refused(t, pipelinetest.Into(t.Context(), results(), stages.WriteNPZ(left)), "out.npz.part exists")
	testenv.Must(os.Stat(left + ".part/data.npy"))
}

func TestNPZWithNoFramesWritesNothing(t *testing.T) {
	dir := t.TempDir()
	testenv.NoError(t, pipelinetest.Into(t.Context(), pipelinetest.Feed(pipeline.Format{}), stages.WriteNPZ(filepath.Join(dir, "out.npz"))))
	refused(t, pipelinetest.Into(t.Context(), pipelinetest.Feed(pipeline.Format{Shape: []int{2, 2}}, []byte{1}), stages.WriteNPZ(filepath.Join(dir, "out.npz"))), "within a row")
	if left := testenv.Must(os.ReadDir(dir)); len(left) > 0 {
		t.Errorf("the folder holds %v", left)
	}
}

func TestTheManualsProgramReadsAnNPZ(t *testing.T) {
	t.Parallel()
	path := npzPath(t)
	testenv.NoError(t, pipelinetest.Into(t.Context(), results(), stages.WriteNPZ(path)))
	_, program, _ := strings.Cut(string(testenv.Must(os.ReadFile(filepath.Join(testenv.ModuleRoot(t), "docs/reference/stages.md")))), "```py\n")
	program, _, _ = strings.Cut(strings.NewReplacer(`"out.npz"`, "sys.argv[1]", "image", "mask").Replace(program), "```")
	wantNPZ(t, path, program+`print([b.tolist() for b in boxes], mask_times, headers[1]["sequence"])`, "[[[1, 2], [-3, 4]], []] [1500000000] 6")
}
