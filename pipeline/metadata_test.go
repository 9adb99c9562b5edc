package pipeline_test

import (
	"bytes"
	"context"
	"errors"
	"maps"
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/penstock-go/penstock/internal/test/testenv"
	"github.com/penstock-go/penstock/pipeline"
	"github.com/penstock-go/penstock/pipeline/pipelinetest"
)

func TestMetadataBehavesAsAMap(t *testing.T) {
	declared := map[string]int{"a": 3, "ab": 300, "b": 1, "größe": 20}
	names := append(slices.Sorted(maps.Keys(declared)), "", "undeclared")
	rapid.Check(t, func(r *rapid.T) {
		var models []map[string][]byte
		var writes []func(pipeline.Draft) error
		for range 2 {
			model := map[string][]byte{}
			var steps []func(pipeline.Draft)
			for range rapid.IntRange(0, 12).Draw(r, "steps") {
				name := rapid.SampledFrom(names).Draw(r, "name")
				limit, known := declared[name]
				if name == "" {
					limit, known = 64, true
				}
				value := bytes.Repeat([]byte{byte(len(steps))}, rapid.IntRange(0, limit+1).Draw(r, "size"))
				valid := known && len(value) <= limit
				if valid {
					model[name] = value
				}
				steps = append(steps, func(d pipeline.Draft) {
					if err := d.SetNamedMetadata(name, value); (err == nil) != valid {
						r.Errorf("%d bytes of %q: %v", len(value), name, err)
					}
				})
			}
			models, writes = append(models, model), append(writes, func(d pipeline.Draft) error {
				for _, step := range steps {
					step(d)
				}
				return d.Send(1)
			})
		}
		inspect(t, writer(pipeline.Format{Size: 1, Metadata: declared}, writes...), func(f pipeline.Frame) {
			model := models[f.Sequence()]
			var want, listed []string
			for _, name := range names {
				if got := f.NamedMetadata(name); !bytes.Equal(got, model[name]) || len(got) == 0 && got != nil {
					r.Errorf("%q is %v, want %v", name, got, model[name])
				}
				if name != "" && len(model[name]) > 0 {
					want = append(want, name)
				}
			}
			for name := range f.AllNamedMetadata() {
				listed = append(listed, name)
			}
			if !slices.Equal(listed, want) {
				r.Errorf("it lists %q, want %q", listed, want)
			}
		})
	})
}

func TestMetadataBeyondItsDeclarationIsRefused(t *testing.T) {
	_, err := pipelinetest.Run(t.Context(), writer(pipeline.Format{Size: 1, Metadata: map[string]int{"gain": 4}}, func(d pipeline.Draft) error {
		wantErrorWith(t, d.SetNamedMetadata("gain", make([]byte, 5)), `5 bytes of the metadata entry "gain", which is declared to have at most 4`)
		wantErrorWith(t, d.SetNamedMetadata("gian", []byte{1}), `"gian", which is not declared in Format.Metadata`)
		wantErrorWith(t, d.SetMetadata(make([]byte, 65)), "65 bytes of metadata: the limit is 64")
		return d.Send(1)
	}))
	testenv.NoError(t, err)
}

// The source has one slot, which it has reused before the sink sees a frame that was made from it.
func TestMetadataIsInheritedAsACopy(t *testing.T) {
	var writes []func(pipeline.Draft) error
	for _, value := range []string{"one", "two"} {
		writes = append(writes, func(d pipeline.Draft) error {
			return errors.Join(d.SetNamedMetadata("kept", []byte(value)), d.SetNamedMetadata("removed", []byte{1}), d.SetMetadata([]byte(value)), d.Send(1))
		})
	}
	var first pipeline.Draft
	format := pipeline.Format{Size: 1, Metadata: map[string]int{"added": 2}}
	delay := pipeline.ProcessorFunc(func(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
		out, err := env.NewOutput(pipeline.OutputConfig{Format: format})
		return func(ctx context.Context, f pipeline.Frame) (err error) {
			if f.Sequence() == 0 {
				first, err = out.Claim(ctx)
				return err
			}
			return errors.Join(first.SetNamedMetadata("added", []byte("hi")), first.SetNamedMetadata("removed", nil), first.Send(1))
		}, err
	})
	out := testenv.Must(pipelinetest.Run(t.Context(), writer(pipeline.Format{Size: 1, Metadata: map[string]int{"kept": 3, "removed": 1}}, writes...), delay))
	got, want := out.Frames[0], map[string][]byte{"added": []byte("hi"), "kept": []byte("one")}
	if !maps.EqualFunc(got.NamedMetadata, want, bytes.Equal) || string(got.Metadata) != "one" {
		t.Errorf("got %q and %q", got.NamedMetadata, got.Metadata)
	}
	if want := map[string]int{"added": 2, "kept": 3, "removed": 1}; !maps.Equal(out.Format.Metadata, want) || len(format.Metadata) != 1 {
		t.Errorf("the output declares %v, and the stage's own map is now %v", out.Format.Metadata, format.Metadata)
	}
}

func TestADraftIsCheckedAgainstTheFormatThatItIsSentIn(t *testing.T) {
	_, err := pipelinetest.Run(t.Context(), pipeline.SourceFunc(func(ctx context.Context, env *pipeline.Env) error {
		out := testenv.Must(env.NewOutput(pipeline.OutputConfig{Format: pipeline.Format{Size: 1, Metadata: map[string]int{"m": 9}}}))
		d := testenv.Must(out.Claim(ctx))
		wantErrorWith(t, out.SetFormat(pipeline.Format{Size: 1, Metadata: map[string]int{"m": 10}}), "make a new output")
		return errors.Join(d.SetNamedMetadata("m", make([]byte, 9)), out.SetFormat(pipeline.Format{Size: 1, Metadata: map[string]int{"m": 8}}), d.Send(1))
	}))
	wantErrorWith(t, err, `send 9 bytes of the metadata entry "m"`)
}
