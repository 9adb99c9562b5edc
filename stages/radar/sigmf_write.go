package radar

import (
	"cmp"
	"context"
	"crypto/sha512"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"hash"
	"io"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/penstock-go/penstock/internal/stagekit"
	"github.com/penstock-go/penstock/internal/stagekit/outfile"
	"github.com/penstock-go/penstock/pipeline"
)

// WriteSigMF returns a sink that records an [IQ] stream, whose frames must be in host or pinned memory. Given
// NAME.sigmf-meta or NAME.sigmf-data, it writes both files. Given NAME.sigmf, it writes an archive. Existing files are
// replaced.
//
// A stream from [ReadSigMF] keeps its sample bytes, offset, captures and annotations. Each gap in the stream, and each
// change of frequency, starts a new capture. A change of type, channels or sample rate is an error. Frames that are
// marked incomplete, invalid or over range get an annotation.
//
// No file is created or changed before the first samples arrive. After that the metadata is updated every second, so
// the recording can be opened even if the process is killed; it then lacks only core:sha512. An archive is packed at
// the end. Until then its two files are in the folder NAME.sigmf.part, which must not already exist.
func WriteSigMF(path string) pipeline.Sink { return &sigmfWriter{path: path} }

type sigmfWriter struct {
	path    string
	base    string             // the path of the two files, without their suffixes
	part    outfile.PartFolder // holds the pair until it is packed; empty unless the output is an archive
	first   *inputStream       // the format of the first samples; nil until they arrive
	file    *os.File           // the data file
	env     *pipeline.Env      // of the current opening
	sum     hash.Hash
	scratch []byte
	saved   time.Time // when the metadata was last written

	mu    sync.Mutex // guards index and stale, which the refresh goroutine also uses
	index fileIndex
	stale bool
}

func (*sigmfWriter) Name() string { return "write-sigmf" }

func (w *sigmfWriter) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	finish := sync.OnceValue(w.finish)
	stagekit.OnFinalClose(env, finish)
	env.KeepAll()
	w.env = env
	s, err := newInputStream(env)
	if err != nil {
		return nil, err
	}
	if w.first == nil {
		err = w.resolvePaths()
	} else {
		err = w.resume(s)
	}
	if errors.Is(err, stagekit.ErrNeedsAnotherFile) {
		return nil, cmp.Or(finish(), err)
	} else if err != nil {
		return nil, err
	}
	stagekit.EverySecond(env, w.refresh)
	return func(_ context.Context, f pipeline.Frame) error { return w.write(s, f) }, nil
}

// resolvePaths chooses and checks the paths of the files. It changes nothing on disk.
func (w *sigmfWriter) resolvePaths() (err error) {
	if _, err := os.Stat(filepath.Dir(w.path)); err != nil {
		return fmt.Errorf("write %s: %w", w.path, err)
	}
	w.base = sigmfBase(w.path)
	if _, isArchive := cutSuffix(w.path, tarSuffix); isArchive {
		w.part, err = outfile.PartFolderOf(w.path)
		w.base = filepath.Join(string(w.part), filepath.Base(w.base))
	}
	return err
}

// resume continues the recording after a change of format.
func (w *sigmfWriter) resume(s *inputStream) error {
	if f := w.first; f.Type != s.Type || f.Pairs != s.Pairs || f.Channels != s.Channels || f.SampleRate != s.SampleRate {
		return fmt.Errorf("after %d samples the stream changed from %s to %s, and a SigMF recording holds one kind of sample: %w",
			w.index.samples, f.sampleFormat(), s.sampleFormat(), stagekit.ErrNeedsAnotherFile)
	}
	if time.Since(w.saved) >= time.Second { // the stage may reopen too often for its timer to fire
		if err := w.refresh(); err != nil {
			return err
		}
	}
	return w.openData()
}

// openData opens the data file until the stage closes. The file is closed before finish runs.
func (w *sigmfWriter) openData() (err error) {
	if w.file, err = outfile.Append(w.base + dataSuffix); err == nil {
		w.env.Defer(w.file.Close)
	}
	return err
}

func (w *sigmfWriter) write(s *inputStream, f pipeline.Frame) error {
	data := f.Data().Bytes()
	if len(data)%s.stride() != 0 {
		return fmt.Errorf("frame %d has %d bytes, which is not a whole number of %d-byte samples", f.Sequence(), len(data), s.stride())
	}
	if len(data) == 0 {
		return nil
	}
	if format := cmp.Or(w.first, s); format.bigEndian {
		w.scratch = append(w.scratch[:0], data...)
		data = w.scratch
		format.swapBytes(data)
	}
	if w.first == nil {
		return w.begin(s, f, data)
	}
	if err := stagekit.WriteWhole(w.file, data); err != nil {
		return fmt.Errorf("after %d samples: %w", w.index.samples, err)
	}
	w.sum.Write(data)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stale = w.index.add(s, f) || w.stale
	return nil
}

// begin creates both files, with the first frame. Existing files are replaced only after the samples are written.
func (w *sigmfWriter) begin(s *inputStream, f pipeline.Frame, data []byte) error {
	if err := w.part.Create(); err != nil {
		return err
	}
	var c fileIndex
	c.add(s, f)
	err := outfile.Replace(w.base+metaSuffix, func(meta io.Writer) error {
		if err := encodeMeta(meta, c.describe()); err != nil {
			return err
		}
		return outfile.Replace(w.base+dataSuffix, func(file io.Writer) error { return stagekit.WriteWhole(file, data) })
	})
	if err != nil {
		_ = w.part.Remove() // err says what went wrong
		return err
	}
	w.first, w.sum = s, sha512.New()
	w.sum.Write(data)
	w.mu.Lock()
	w.index = c
	w.mu.Unlock()
	return w.openData()
}

func (w *sigmfWriter) refresh() error {
	w.mu.Lock()
	if !w.stale {
		w.mu.Unlock()
		return nil
	}
	c := w.index.clone()
	w.stale = false
	w.mu.Unlock()
	return w.save(c.describe())
}

// finish writes the final metadata and packs an archive. The handler and the refresh goroutine must have stopped.
func (w *sigmfWriter) finish() error {
	if w.first == nil {
		return nil
	}
	m := w.index.describe()
	m.Global["core:sha512"] = hex.EncodeToString(w.sum.Sum(nil))
	m.Global["core:recorder"] = cmp.Or(w.first.global.text("core:recorder"), recorderName)
	if err := w.save(m); err != nil || w.part == "" {
		return err
	}
	if err := packArchive(w.path, w.base); err != nil {
		return fmt.Errorf("%w; the recording is %s", err, w.base+metaSuffix)
	}
	return w.part.Remove(w.base+metaSuffix, w.base+dataSuffix)
}

func (w *sigmfWriter) save(m metaFile) error {
	err := outfile.Replace(w.base+metaSuffix, func(file io.Writer) error { return encodeMeta(file, m) })
	w.saved = time.Now()
	return err
}

func encodeMeta(w io.Writer, m metaFile) error {
	e := json.NewEncoder(w)
	e.SetIndent("", "    ")
	e.SetEscapeHTML(false)
	return e.Encode(m)
}
