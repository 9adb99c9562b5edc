package radar

import (
	"cmp"
	"context"
	"crypto/sha512"
	"encoding/hex"
	"encoding/json"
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

// WriteSigMF returns a sink that records an [IQ] stream in host or pinned memory. It replaces NAME.sigmf-meta and
// NAME.sigmf-data, given either, or makes an archive, given NAME.sigmf.
//
// What [ReadSigMF] read keeps its samples' bytes, offset, captures and annotations. Each gap in the stream, and each
// change of frequency, starts a capture; a change of type, channels or sample rate is an error. Samples whose frame
// is marked incomplete, invalid or over range get an annotation.
//
// No file is made or changed before the first samples come. From then on the metadata is about a second behind at
// most, so a recording that is killed still opens; it lacks only core:sha512. An archive is packed at the end, and is
// until then such a pair in the folder NAME.sigmf.part, which must not exist yet.
func WriteSigMF(path string) pipeline.Sink { return &sigmfWriter{path: path} }

type sigmfWriter struct {
	path    string
	base    string             // of the pair of files
	part    outfile.PartFolder // holds the pair until it is packed; empty unless the output is an archive
	first   *source            // what the file is; nil until it has samples
	file    *os.File           // the data; nil between openings
	sum     hash.Hash
	scratch []byte
	saved   time.Time // when the metadata was last written

	mu       sync.Mutex // guards the rest against the goroutine that refreshes the metadata
	contents contents
	stale    bool
}

func (*sigmfWriter) Name() string { return "write-sigmf" }

func (w *sigmfWriter) OpenSink(_ context.Context, env *pipeline.Env) (pipeline.Handler, error) {
	stagekit.OnFinalClose(env, w.finish)
	env.Defer(w.closeData) // runs before finish
	s, err := sourceOf(env.Inputs()[0])
	if err != nil {
		return nil, err
	}
	if w.first == nil {
		err = w.choosePlace()
	} else {
		err = w.resume(s)
	}
	if err != nil {
		return nil, err
	}
	stagekit.EverySecond(env, w.refresh)
	return func(_ context.Context, f pipeline.Frame) error { return w.write(s, f) }, nil
}

// choosePlace changes nothing on disk.
func (w *sigmfWriter) choosePlace() (err error) {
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

// resume goes on with the recording after a change of format.
func (w *sigmfWriter) resume(s *source) error {
	if f := w.first; f.Type != s.Type || f.Pairs != s.Pairs || f.Channels != s.Channels || f.SampleRate != s.SampleRate {
		return fmt.Errorf("after %d samples the stream changed from %s to %s, and a SigMF recording holds one kind: write the rest to another",
			w.contents.samples, f.spell(), s.spell())
	}
	if time.Since(w.saved) >= time.Second { // an opening may be too short for its own timer
		if err := w.refresh(); err != nil {
			return err
		}
	}
	return w.openData()
}

func (w *sigmfWriter) openData() (err error) {
	w.file, err = outfile.Append(w.base + dataSuffix)
	return err
}

func (w *sigmfWriter) closeData() error {
	file := w.file
	if w.file = nil; file == nil {
		return nil
	}
	return file.Close()
}

func (w *sigmfWriter) write(s *source, f pipeline.Frame) error {
	data := f.Data().Bytes()
	if len(data)%s.stride() != 0 {
		return fmt.Errorf("frame %d has %d bytes, which is not a whole number of %d-byte samples", f.Sequence(), len(data), s.stride())
	}
	if len(data) == 0 {
		return nil
	}
	if kind := cmp.Or(w.first, s); kind.bigEndian {
		w.scratch = append(w.scratch[:0], data...)
		data = w.scratch
		kind.swap(data)
	}
	if w.first == nil {
		return w.begin(s, f, data)
	}
	if err := stagekit.WriteWhole(w.file, data); err != nil {
		return fmt.Errorf("after %d samples: %w", w.contents.samples, err)
	}
	w.sum.Write(data)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stale = w.contents.add(s, f) || w.stale
	return nil
}

// begin makes the pair of files, with the first frame. Neither replaces an old one until the samples are written.
func (w *sigmfWriter) begin(s *source, f pipeline.Frame, data []byte) error {
	if err := w.part.Create(); err != nil {
		return err
	}
	var c contents
	c.add(s, f)
	err := outfile.Replace(w.base+metaSuffix, func(meta io.Writer) error {
		if err := encodeMeta(meta, c.describe()); err != nil {
			return err
		}
		return outfile.Replace(w.base+dataSuffix, func(file io.Writer) error {
			_, err := file.Write(data)
			return err
		})
	})
	if err != nil {
		_ = w.part.Remove() // err says what went wrong
		return err
	}
	w.first, w.sum = s, sha512.New()
	w.sum.Write(data)
	w.mu.Lock()
	w.contents = c
	w.mu.Unlock()
	return w.openData()
}

func (w *sigmfWriter) refresh() error {
	w.mu.Lock()
	if !w.stale {
		w.mu.Unlock()
		return nil
	}
	c := w.contents.clone()
	w.stale = false
	w.mu.Unlock()
	return w.save(c.describe())
}

// finish runs once the handler and the refreshing have ended.
func (w *sigmfWriter) finish() error {
	if w.first == nil {
		return nil
	}
	m := w.contents.describe()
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
