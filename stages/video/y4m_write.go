package video

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"slices"

	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/pipeline"
)

// WriteY4M returns a sink that writes frames in host or pinned memory as YUV4MPEG2. The caller closes w after the
// pipeline has run.
//
// A stream from [ReadY4M] is reproduced byte for byte. Packed and padded layouts are rearranged into planes, without
// changing the samples. If a write to a file fails, the file is truncated to its whole frames.
//
// RGB input is an error. So is a change of format after the first frame, because a file has one header.
func WriteY4M(w io.Writer) pipeline.Sink { return &y4mWriter{w: w} }

type y4mWriter struct {
	w      io.Writer
	layout Layout // of the file
	header string // empty once it has been written
	frames int
	buffer []byte
}

func (*y4mWriter) Name() string { return "write-y4m" }

// A frame under singleWriteBytes is copied after its FRAME line, which costs less than a second write call.
const singleWriteBytes = 32 << 10

func (y *y4mWriter) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	stagekit.KeepAllFor(env, y.w)
	l, err := hostLayout(env)
	if err != nil {
		return nil, err
	}
	output, err := l.toPlanar()
	if err != nil {
		return nil, err
	}
	if err := y.setLayout(output); err != nil {
		return nil, err
	}
	stagekit.OnFinalClose(env, y.writeHeader) // for a stream with no frames
	g := l.geometry()
	alreadyPlanar := g == output.geometry()
	row := make([]uint16, l.Width)
	return func(_ context.Context, f pipeline.Frame) error {
		if err := stagekit.CheckLength(f, g.size); err != nil {
			return err
		}
		line, data := f.NamedMetadata(y4mFrameEntry), f.Data().Bytes()[:g.size]
		if !startsWith(line, y4mFrame) || bytes.ContainsAny(line, "\r\n") {
			line = []byte(y4mFrame)
		}
		if err := y.writeHeader(); err != nil {
			return err
		}
		y.buffer = append(append(y.buffer[:0], line...), '\n')
		if !alreadyPlanar {
			y.buffer, data = g.appendPlanes(y.buffer, data, row), nil
		} else if len(data) < singleWriteBytes {
			y.buffer, data = append(y.buffer, data...), nil
		}
		if err := stagekit.WriteWhole(y.w, y.buffer, data); err != nil {
			return fmt.Errorf("after %d whole frames: %w", y.frames, err)
		}
		y.frames++
		return nil
	}, nil
}

func (y *y4mWriter) setLayout(l Layout) error {
	header := l.y4mHeader()
	l.header, l.Tags = "", "" // they do not change what the frames mean
	if y.frames == 0 {
		y.layout, y.header = l, header+"\n"
	} else if l != y.layout {
		return fmt.Errorf("after %d frames the video changed from %q to %q, and a Y4M file holds one format: %w",
			y.frames, y.layout.canonicalHeader(), l.canonicalHeader(), stagekit.ErrNeedsAnotherFile)
	}
	return nil
}

func (y *y4mWriter) writeHeader() error {
	header := y.header
	y.header = ""
	return stagekit.WriteWhole(y.w, []byte(header)) // writes nothing the second time
}

// appendPlanes appends a frame's samples as Y4M planes. row is scratch space, with the frame's width.
func (g *geometry) appendPlanes(dst, frame []byte, row []uint16) []byte {
	for i := range g.components {
		c := &g.parts[i]
		row := row[:c.width]
		for y := range c.height {
			g.unpack(row, frame, c, y)
			at := len(dst)
			if g.coding == codeByte {
				dst = slices.Grow(dst, len(row))[:at+len(row)]
				for x, v := range row {
					dst[at+x] = byte(v)
				}
				continue
			}
			dst = slices.Grow(dst, 2*len(row))[:at+2*len(row)]
			for x, v := range row {
				binary.LittleEndian.PutUint16(dst[at+2*x:], v)
			}
		}
	}
	return dst
}
