package radar

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/penstock-go/penstock/internal/stagekit/outfile"
)

// cutSuffix is like strings.CutSuffix, but ignores case.
func cutSuffix(name, suffix string) (string, bool) {
	if n := len(name) - len(suffix); n >= 0 && strings.EqualFold(name[n:], suffix) {
		return name[:n], true
	}
	return name, false
}

// sigmfBase returns a recording's name without its extension.
func sigmfBase(name string) string {
	for _, suffix := range []string{metaSuffix, dataSuffix, tarSuffix} {
		if base, ok := cutSuffix(name, suffix); ok {
			return base
		}
	}
	return name
}

// newDataset parses a metadata file, and works out the name of the data file in the same folder.
func newDataset(meta io.Reader, metaName string) (*dataset, error) {
	r, err := parseMeta(meta)
	if err != nil {
		return nil, err
	}
	name := strings.TrimPrefix(strings.TrimPrefix(r.global.text("core:dataset"), "./"), `.\`)
	switch {
	case strings.EqualFold(r.global.text("core:metadata_only"), "true") && name == "":
		return nil, errors.New("core:metadata_only is set, so the recording has no samples")
	case strings.ContainsAny(name, `/\`) || name == "." || name == "..":
		return nil, fmt.Errorf("core:dataset is %.100q, which is outside the recording's folder: put the file beside the metadata, and give only its name", name)
	}
	return &dataset{recording: r, name: cmp.Or(name, sigmfBase(metaName)+dataSuffix)}, nil
}

// A dataset is a recording whose data file is open.
type dataset struct {
	*recording
	name string
	data *io.SectionReader
	io.Closer
}

// openSigMF opens an archive, or a pair of files given the name of either one.
func openSigMF(name string) (*dataset, error) {
	if _, ok := cutSuffix(name, tarSuffix); ok {
		file, size, err := openRegular(name)
		if err != nil {
			return nil, err
		}
		d, err := openArchive(io.NewSectionReader(file, 0, size))
		if err != nil {
			file.Close()
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		d.Closer = file
		return d, nil
	}
	if _, ok := cutSuffix(name, metaSuffix); !ok {
		name = anyCase(sigmfBase(name) + metaSuffix)
	}
	meta, _, err := openRegular(name)
	if err != nil {
		return nil, err
	}
	defer meta.Close()
	d, err := newDataset(meta, filepath.Base(name))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	d.name = anyCase(filepath.Join(filepath.Dir(name), d.name))
	if d.global.text("core:dataset") != "" {
		// The name comes from the metadata, so it must not escape the folder through a symbolic link either.
		if err := checkInside(d.name); err != nil {
			return nil, fmt.Errorf("%s: core:dataset: %w", name, err)
		}
	}
	file, size, err := openRegular(d.name)
	if err != nil {
		return nil, fmt.Errorf("the samples of %s: %w", name, err)
	}
	d.data, d.Closer = io.NewSectionReader(file, 0, size), file
	return d, nil
}

func checkInside(name string) error {
	root, err := os.OpenRoot(filepath.Dir(name))
	if err != nil {
		return err
	}
	defer root.Close()
	if _, err := root.Stat(filepath.Base(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%s must be a file inside the recording's folder: %w", filepath.Base(name), err)
	}
	return nil
}

// anyCase returns name, or if that does not exist, a file whose name differs only in case, as may happen on Windows.
func anyCase(name string) string {
	if _, err := os.Lstat(name); errors.Is(err, fs.ErrNotExist) {
		entries, _ := os.ReadDir(filepath.Dir(name)) // opening the file will report any error
		for _, e := range entries {
			if strings.EqualFold(e.Name(), filepath.Base(name)) {
				return filepath.Join(filepath.Dir(name), e.Name())
			}
		}
	}
	return name
}

// openRegular opens a regular file and returns its size. It checks the type first, because opening a FIFO would block.
func openRegular(name string) (*os.File, int64, error) {
	info, err := os.Stat(name)
	if err != nil {
		return nil, 0, err
	}
	if !info.Mode().IsRegular() {
		return nil, 0, fmt.Errorf("%s is not a regular file", name)
	}
	file, err := os.Open(name)
	return file, info.Size(), err
}

const maxArchiveFiles = 4096

// openArchive opens the only recording in a tar file. The samples are read in place, without extracting them.
func openArchive(file *io.SectionReader) (*dataset, error) {
	members := map[string]*io.SectionReader{}
	var metas []string
	archive := tar.NewReader(file)
	for n := 0; ; n++ {
		h, err := archive.Next()
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil && !errors.Is(err, tar.ErrInsecurePath) { // nothing is extracted
			return nil, fmt.Errorf("it is cut off, or is not a plain tar archive (decompress one that is compressed): %w", err)
		}
		if n == maxArchiveFiles {
			return nil, fmt.Errorf("it holds over %d files: extract the recording with tar", maxArchiveFiles)
		}
		if h.Typeflag == tar.TypeGNUSparse || h.PAXRecords["GNU.sparse.major"]+h.PAXRecords["GNU.sparse.size"] != "" {
			return nil, fmt.Errorf("%.100q is stored as a sparse file: extract the recording with tar", h.Name)
		}
		name := strings.ToLower(path.Clean(h.Name))
		if h.Typeflag != tar.TypeReg || strings.HasPrefix(path.Base(name), "._") { // macOS adds "._" files
			continue
		}
		at, _ := file.Seek(0, io.SeekCurrent) // cannot fail on a SectionReader
		if strings.HasSuffix(name, metaSuffix) && members[name] == nil {
			metas = append(metas, name)
		}
		members[name] = io.NewSectionReader(file, at, h.Size)
	}
	if len(metas) != 1 {
		return nil, fmt.Errorf("it holds %d recordings, not one: extract it with tar, and give the %s file to read", len(metas), metaSuffix)
	}
	d, err := newDataset(members[metas[0]], path.Base(metas[0]))
	if err != nil {
		return nil, fmt.Errorf("%.100q: %w", metas[0], err)
	}
	if d.data = members[path.Join(path.Dir(metas[0]), strings.ToLower(d.name))]; d.data == nil {
		return nil, fmt.Errorf("it has no %.100q beside %.100q", d.name, metas[0])
	}
	return d, nil
}

// packArchive writes the archive name, with the metadata and data files whose paths start with base.
func packArchive(name, base string) error {
	return outfile.Replace(name, func(w io.Writer) error {
		archive := tar.NewWriter(w)
		for _, suffix := range []string{metaSuffix, dataSuffix} {
			if err := addToArchive(archive, filepath.Base(base), base+suffix); err != nil {
				return err
			}
		}
		return archive.Close()
	})
}

func addToArchive(archive *tar.Writer, folder, name string) error {
	file, err := os.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err == nil {
		err = archive.WriteHeader(&tar.Header{Name: folder + "/" + info.Name(), Size: info.Size(), Mode: 0o644, ModTime: info.ModTime(), Format: tar.FormatPAX})
	}
	if err == nil {
		_, err = io.Copy(archive, file)
	}
	return err
}
