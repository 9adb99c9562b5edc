// Package sysfs reads /sys, /proc and /dev, and records each result, so that a diagnosis can be
// replayed on another machine.
package sysfs

import (
	"os"
	"path/filepath"
	"strings"
)

// A Record holds the results so far. Its keys are "PATH" for a file's text, "PATH@" for where a link
// leads, "PATH/" for a folder's names, and "PATH#WHAT" for a digest. What could not be read is absent.
type Record map[string]string

// A Tree reads from a file system, or replays a record. It is not safe for concurrent use.
type Tree struct {
	root   string // empty in a replay
	record Record
}

// Open returns the tree below a folder, which is "/" outside tests.
func Open(root string) *Tree { return &Tree{root, Record{}} }

// Replay returns a tree that knows only what a record holds.
func Replay(r Record) *Tree { return &Tree{record: r} }

// Record returns what has been read. It grows with each read.
func (t *Tree) Record() Record { return t.record }

func (t *Tree) lookup(path, suffix string, read func(path string) (string, error)) (string, bool) {
	answer, known := t.record[path+suffix]
	if known || t.root == "" {
		return answer, known
	}
	answer, err := read(filepath.Join(t.root, path))
	if err != nil {
		return "", false
	}
	t.record[path+suffix] = answer
	return answer, true
}

// Read returns a file's text without the space around it, or "" if it cannot be read.
func (t *Tree) Read(path string) string {
	text, _ := t.lookup(path, "", func(path string) (string, error) {
		data, err := os.ReadFile(path)
		return strings.TrimSpace(string(data)), err
	})
	return text
}

// Exists reports whether there is anything at a path. It opens nothing.
func (t *Tree) Exists(path string) bool {
	_, ok := t.lookup(path, "#exists", func(path string) (string, error) {
		_, err := os.Stat(path)
		return "yes", err
	})
	return ok
}

// Resolve returns where a link leads, or "".
func (t *Tree) Resolve(path string) string {
	target, _ := t.lookup(path, "@", func(path string) (string, error) {
		target, err := filepath.EvalSymlinks(path)
		return strings.TrimPrefix(target, strings.TrimSuffix(t.root, "/")), err
	})
	return target
}

// List returns the names in a folder, in order.
func (t *Tree) List(dir string) []string {
	names, _ := t.lookup(dir, "/", func(dir string) (string, error) {
		entries, err := os.ReadDir(dir)
		names := make([]string, len(entries))
		for i, e := range entries {
			names[i] = e.Name()
		}
		return strings.Join(names, " "), err
	})
	return strings.Fields(names)
}

// Digest returns digest's summary of a file, or "" if the file cannot be read. Only the summary is
// recorded, so use it for a file that is large or private.
func (t *Tree) Digest(path, what string, digest func(data []byte) string) string {
	text, _ := t.lookup(path, "#"+what, func(path string) (string, error) {
		data, err := os.ReadFile(path)
		if err != nil {
			return "", err
		}
		return digest(data), nil
	})
	return text
}

// Select returns the names in a folder that keep accepts. keep is given a tree whose reads are not recorded.
func (t *Tree) Select(dir, what string, keep func(scratch *Tree, name string) bool) []string {
	names, _ := t.lookup(dir, "#"+what, func(string) (string, error) {
		var kept []string
		scratch := Open(t.root)
		for _, name := range scratch.List(dir) {
			if keep(scratch, name) {
				kept = append(kept, name)
			}
		}
		return strings.Join(kept, " "), nil
	})
	return strings.Fields(names)
}
