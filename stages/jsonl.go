package stages

import (
	"context"
	"fmt"
	"io"
	"strconv"

	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// maxJSONValues is the most elements that a format may declare for one line.
const maxJSONValues = 1 << 16

// WriteJSONL returns a sink that writes small frames as JSON Lines. Each frame is one line and one call of Write. The
// frames must be in host or pinned memory, and their format may change, or differ among the feeds of a set. The caller
// closes w after the pipeline has run.
//
//	{"stream":"site.boxes","epoch":1767323045000000,"sequence":7,"captured":"2026-01-02T03:04:05.5Z","captured_ns":1767323045500000000,
//	 "flags":0,"metadata":{"model":"v8"},"parts":{"boxes":[[0,0,8,8],[2,2,4,4]],"mask":null}}
//
// A part is nested arrays of the rows that it has, or null if it is absent. A frame with no parts has "data" in place of
// "parts". If an array's attribute "columns" names its last dimension, as in "x,y,z", each row is an object.
//
// A part that is video is not written, but described, as in {"omitted":"video uint8[720×1280×3]"}. The rest of the format
// may declare up to 65,536 elements. For anything larger, use [WriteNPZ].
//
// Compressed video gets no "data", but a description, as in "codec":"h264","key_frame":true,"bytes":5120.
func WriteJSONL(w io.Writer) pipeline.Sink { return &jsonlWriter{w: w, omitted: map[string]bool{}} }

type jsonlWriter struct {
	w       io.Writer
	omitted map[string]bool // the parts that the log has named
	line    []byte
}

func (*jsonlWriter) Name() string { return "write-jsonl" }

func isPicturePart(a *array) bool {
	return a.isPart && (a.Kind == stagekit.VideoKind || a.Attrs["batch_of"] == stagekit.VideoKind)
}

func (j *jsonlWriter) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	stagekit.KeepAllFor(env, j.w)
	return forEveryInput(env, func(in pipeline.Input) (pipeline.Handler, error) { return j.handlerFor(env, in) })
}

// forEveryInput opens a sink that takes any mixture of formats. After Each, an error refuses only that feed.
func forEveryInput(env *pipeline.Env, handlerFor func(pipeline.Input) (pipeline.Handler, error)) (pipeline.Handler, error) {
	if in := env.Inputs()[0]; !in.Set {
		return handlerFor(in)
	}
	env.OnFeed(func(feed pipeline.Feed) (pipeline.Handler, func(), error) {
		handler, err := handlerFor(feed.Input)
		return handler, nil, err
	})
	return nil, nil
}

func (j *jsonlWriter) handlerFor(env *pipeline.Env, in pipeline.Input) (pipeline.Handler, error) {
	if err := stagekit.OnHost(in); err != nil {
		return nil, err
	}
	if stagekit.IsCompressed(&in.Format) {
		return j.describeCompressed(in.Format), nil
	}
	arrays, err := arraysOf(in.Format)
	if err != nil {
		return nil, err
	}
	values, encoders := 0, make([]func([]byte, pipeline.Frame) ([]byte, error), len(arrays))
	for i, a := range arrays {
		if isPicturePart(a) {
			encoders[i] = j.omit(env, a)
		} else {
			encoders[i], values = newJSONArray(a).appendFrom, values+a.Shape[0]*a.rowBytes/a.Type.Size()
		}
	}
	if values > maxJSONValues {
		return nil, fmt.Errorf("%s sends %s, which is %d values a frame, and JSON lines take up to %d: write a .npz file", in.From, in.Format, values, maxJSONValues)
	}
	header, opening, closing := newJSONHeader(in.Format), ",", "\n"
	if len(in.Format.Parts) > 0 {
		opening, closing = `,"parts":{`, "}\n"
	}
	return func(_ context.Context, f pipeline.Frame) (err error) {
		b := append(header.append(j.line[:0], f), opening...)
		for i, encode := range encoders {
			if b, err = encode(append(appendString(b, arrays[i].Name), ':'), f); err != nil {
				return err
			}
			b = append(b, ',')
		}
		return j.write(f, append(closeList(b, '}'), closing...))
	}, nil
}

func (j *jsonlWriter) describeCompressed(format pipeline.Format) pipeline.Handler {
	header, codec := newJSONHeader(format), appendString([]byte(`,"codec":`), format.Attrs["codec"])
	return func(_ context.Context, f pipeline.Frame) error {
		b := append(header.append(j.line[:0], f), codec...)
		b = strconv.AppendBool(append(b, `,"key_frame":`...), f.Flags()&pipeline.KeyFrame != 0)
		return j.write(f, append(appendInt(b, `,"bytes":`, int64(f.Data().Len())), "}\n"...))
	}
}

// write keeps the line's memory for the next one.
func (j *jsonlWriter) write(f pipeline.Frame, line []byte) error {
	j.line = line
	if err := stagekit.WriteWhole(j.w, line); err != nil {
		return fmt.Errorf("frame %d: %w", f.Sequence(), err)
	}
	return nil
}

// omit returns an encoder that says only whether a part is present.
func (j *jsonlWriter) omit(env *pipeline.Env, a *array) func([]byte, pipeline.Frame) ([]byte, error) {
	if !j.omitted[a.Name] {
		j.omitted[a.Name] = true
		env.Logger().Warn("JSON lines describe a picture, but leave out its pixels: to keep them, write a .npz file", "part", a.Name)
	}
	unnamed := a.Format
	unnamed.Name = ""
	description := append(appendString([]byte(`{"omitted":`), unnamed.String()), '}')
	return func(b []byte, f pipeline.Frame) ([]byte, error) {
		if !f.Part(a.Name).Present {
			return append(b, "null"...), nil
		}
		return append(b, description...), nil
	}
}
