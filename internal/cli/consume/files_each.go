package consume

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/penstock-go/penstock/internal/cli/command"
	"github.com/penstock-go/penstock/internal/cli/endpoint"
	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/internal/stagekit/outfile"
	"github.com/penstock-go/penstock/internal/stream/control"
	"github.com/penstock-go/penstock/pipeline"
)

// linesOfEach returns sinks that write JSON lines, which name their streams, to one file.
func linesOfEach(shared *outputSink) func(stream string) pipeline.Sink {
	var mu sync.Mutex
	return func(string) pipeline.Sink {
		return stagekit.Sink("output", func(env *pipeline.Env) (pipeline.Handler, error) {
			write, err := writeJSONL(shared.file).OpenSink(env.Context(), env)
			return func(ctx context.Context, f pipeline.Frame) error {
				mu.Lock()
				defer mu.Unlock()
				err := shared.write(ctx, f, write)
				if err != nil {
					env.Node().Pipeline().Outer().Fail(err) // the file is every stream's
				}
				return err
			}, err
		})
	}
}

// streamFiles names a file for each run of each stream.
type streamFiles struct {
	*consumer
	output       output
	folder, name string // the name has wildcards

	mu   sync.Mutex
	last map[string]int // by stream, the number of its last file that has frames
}

// fileForEach returns sinks that write each stream to a file of its own.
func (c *consumer) fileForEach(out output, path string) (func(stream string) pipeline.Sink, error) {
	folder, name := filepath.Split(path)
	wildcards := strings.Count(c.streams, "*") + strings.Count(c.streams, ">")
	switch n := strings.Count(name, "*"); {
	case c.chain.Batches():
		return nil, command.Usagef("a batch mixes the streams, so it cannot go to a file for each: leave out batch, or the * in %s", path)
	case strings.Contains(folder, "*"):
		return nil, command.Usagef("%s: only the file's name may have a *, and not its folder", path)
	case n != 1 && n != wildcards:
		return nil, command.Usagef("%s needs one *, or one for each wildcard of %s", path, c.streams)
	}
	if err := outfile.CheckFolder(path); err != nil {
		return nil, err
	}
	files := &streamFiles{consumer: c, output: out, folder: folder, name: name, last: map[string]int{}}
	return files.sinkFor, nil
}

// path returns the name of a stream's nth file. No stream's name has a ~, so two streams never get the same.
func (s *streamFiles) path(stream string, n int) string {
	wildcards, _ := control.Match(s.streams, stream)
	name := s.name
	if strings.Count(name, "*") == 1 {
		wildcards = []string{strings.Join(wildcards, ".")}
	}
	for _, w := range wildcards {
		name = strings.Replace(name, "*", w, 1)
	}
	if extension := filepath.Ext(name); n > 1 {
		name = fmt.Sprintf("%s~%d%s", strings.TrimSuffix(name, extension), n, extension)
	}
	return s.folder + name
}

// next chooses the file for a stream that has started or returned. A .png holds only the newest picture, so that is kept.
func (s *streamFiles) next(stream string) (n int, replace bool) {
	s.mu.Lock()
	n = s.last[stream]
	s.mu.Unlock()
	if n > 0 && endpoint.HasExtension(s.name, ".png") {
		return n, true
	}
	for n++; !s.Files.Overwrite && isTaken(s.path(stream, n)); {
		n++
	}
	return n, s.Files.Overwrite
}

// isTaken reports whether writing to a path would replace a file.
func isTaken(path string) bool {
	names := []string{path, path + ".part"}
	if base := strings.TrimSuffix(path, filepath.Ext(path)); endpoint.HasExtension(path, ".sigmf-meta", ".sigmf-data") {
		names = []string{base + ".sigmf-meta", base + ".sigmf-data"}
	}
	return slices.ContainsFunc(names, func(name string) bool {
		info, err := os.Stat(name)
		return err == nil && (info.Mode().IsRegular() || info.IsDir())
	})
}

// sinkFor creates the file when the stream's format is known, so a stream that never sends leaves none.
func (s *streamFiles) sinkFor(stream string) pipeline.Sink {
	var sink *outputSink
	var n int
	create := func() error {
		sink = s.newSink(&outfile.Set{})
		n, sink.files.Overwrite = s.next(stream)
		path := s.path(stream, n)
		err := s.output.open(sink, path)
		if err == nil {
			s.Console.Info("writing", "stream", stream, "file", path)
		}
		return err
	}
	finish := func() error {
		if sink == nil {
			return nil
		}
		defer func() { sink = nil }()
		if sink.written.Load() {
			s.mu.Lock()
			s.last[stream] = n
			s.mu.Unlock()
		}
		return sink.files.Close()
	}
	open := func(env *pipeline.Env) (pipeline.Handler, error) {
		if sink == nil {
			if err := create(); err != nil {
				return nil, stopIfFull(env, err)
			}
		}
		return sink.OpenSink(env.Context(), env)
	}
	return stagekit.Sink("output", func(env *pipeline.Env) (pipeline.Handler, error) {
		stagekit.OnFinalClose(env, finish)
		write, err := open(env)
		if errors.Is(err, stagekit.ErrNeedsAnotherFile) { // to fail would lose the frames that are in the ring
			if err = finish(); err == nil {
				write, err = open(env)
			}
		}
		return func(ctx context.Context, f pipeline.Frame) error { return stopIfFull(env, write(ctx, f)) }, err
	})
}

// stopIfFull ends the whole run if the disk is full. Every stream would otherwise go on to try one new file after another.
func stopIfFull(env *pipeline.Env, err error) error {
	if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
		env.Node().Pipeline().Outer().Fail(err)
	}
	return err
}
