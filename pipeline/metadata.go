package pipeline

import (
	"errors"
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"
)

// The limits of a frame's metadata.
const (
	MaxMetadata        = 64       // bytes in the entry that has no name, which needs no declaration
	MaxNamedMetadata   = 64 << 10 // bytes in all the named entries together
	MaxMetadataEntries = 256
	MaxName            = 128 // bytes in the name of an entry, a part or a port
)

// checkName keeps names safe to show, and to use as the names of an archive's members.
func checkName(name string) error {
	if name == "" || len(name) > MaxName || strings.ContainsFunc(name, unprintable) || strings.ContainsAny(name, `/\`) {
		return fmt.Errorf(`a name must be from 1 to %d bytes of printable text, without / or \`, MaxName)
	}
	return nil
}

func checkMetadataDeclaration(declared map[string]int) error {
	if len(declared) > MaxMetadataEntries {
		return fmt.Errorf("%d metadata entries: the limit is %d", len(declared), MaxMetadataEntries)
	}
	total := 0
	for name, n := range declared {
		if err := checkName(name); err != nil {
			return fmt.Errorf("the metadata entry %.40q: %w", name, err)
		}
		if n < 1 || n > MaxNamedMetadata {
			return fmt.Errorf("the metadata entry %q is declared with %d bytes: the range is 1 byte to 64 KiB", name, n)
		}
		total += n
	}
	if total > MaxNamedMetadata {
		return fmt.Errorf("%d bytes of named metadata, counting any from earlier stages: the limit is 64 KiB", total)
	}
	return nil
}

// withMetadataOf adds the inputs' entries to the format's declaration, because drafts inherit them.
func (f Format) withMetadataOf(inputs []Input) Format {
	for _, in := range inputs {
		if len(in.Format.Metadata) == 0 {
			continue
		}
		all := maps.Clone(in.Format.Metadata)
		for name, n := range f.Metadata {
			all[name] = max(all[name], n)
		}
		f.Metadata = all
	}
	return f
}

// checkEntry takes the name as bytes or as a string, so that neither caller allocates.
func checkEntry[Name []byte | string](declared map[string]int, name Name, size int) error {
	limit, ok := declared[string(name)]
	switch {
	case len(name) == 0 && size > MaxMetadata:
		return fmt.Errorf("%d bytes of metadata: the limit is %d, so declare a named entry for more", size, MaxMetadata)
	case len(name) > 0 && !ok:
		return fmt.Errorf("the metadata entry %.40q, which is not declared in Format.Metadata", string(name))
	case len(name) > 0 && size > limit:
		return fmt.Errorf("%d bytes of the metadata entry %q, which is declared to have at most %d", size, string(name), limit)
	}
	return nil
}

// entries is a frame's metadata. Each entry is a byte with the length of its name, a little-endian uint32 with the
// length of its value, and then the name and the value. They are sorted by name, and no value is empty.
type entries []byte

const entryHeader = 5

// cut returns the first entry, and those after it.
func (e entries) cut() (name, value []byte, rest entries) {
	start := entryHeader + int(e[0])
	end := start + int(le.Uint32(e[1:]))
	return e[entryHeader:start], e[start:end:end], e[end:]
}

func (e entries) get(name string) []byte {
	for len(e) > 0 {
		var n, value []byte
		if n, value, e = e.cut(); string(n) == name {
			return value
		}
	}
	return nil
}

// named yields each entry but the one that has no name.
func (e entries) named(yield func(string, []byte) bool) {
	for len(e) > 0 {
		var name, value []byte
		if name, value, e = e.cut(); len(name) > 0 && !yield(string(name), value) {
			return
		}
	}
}

// set changes the entries in place.
func (e entries) set(name string, value []byte) entries {
	at := 0
	for at < len(e) {
		n, _, rest := e[at:].cut()
		if string(n) >= name {
			if string(n) == name {
				e = append(e[:at], rest...)
			}
			break
		}
		at = len(e) - len(rest)
	}
	if len(value) == 0 {
		return e
	}
	size := entryHeader + len(name) + len(value)
	e = slices.Grow(e, size)[:len(e)+size]
	copy(e[at+size:], e[at:])
	entry := le.AppendUint32(append(e[:at], byte(len(name))), uint32(len(value)))
	copy(e[len(append(entry, name...)):], value)
	return e
}

// check verifies entries, which may come from a peer, against a declaration.
func (e entries) check(declared map[string]int) error {
	var previous []byte
	for len(e) > 0 {
		if len(e) < entryHeader || int64(len(e)) < entryHeader+int64(e[0])+int64(le.Uint32(e[1:])) {
			return errors.New("metadata that ends in the middle of an entry")
		}
		name, value, rest := e.cut()
		if len(value) == 0 || previous != nil && string(name) <= string(previous) {
			return fmt.Errorf("the metadata entry %.40q, which is empty, repeated or out of order", name)
		}
		if err := checkEntry(declared, name, len(value)); err != nil {
			return err
		}
		previous, e = name, rest
	}
	return nil
}

// entriesSize returns the most bytes that a frame's entries can take.
func entriesSize(declared map[string]int) int {
	total := entryHeader + MaxMetadata
	for name, n := range declared {
		total += entryHeader + len(name) + n
	}
	return total
}

func (h *header) metadata() entries {
	if h.side == nil {
		return nil
	}
	return h.side.metadata
}

// Metadata returns the entry that has no name: see [Draft.SetMetadata].
func (f Frame) Metadata() []byte { return f.NamedMetadata("") }

// NamedMetadata returns an entry's value, or nil if the frame has none. The value is in host memory, even if the
// frame is on a GPU. It is read-only, and valid until the frame is released.
func (f Frame) NamedMetadata(name string) []byte { return f.live().metadata().get(name) }

// AllNamedMetadata yields the frame's named entries, sorted by name.
func (f Frame) AllNamedMetadata() iter.Seq2[string, []byte] { return f.live().metadata().named }

// SetMetadata sets the entry that has no name, which holds up to [MaxMetadata] bytes and needs no declaration. It
// belongs to the user: no built-in processor sets it.
func (d Draft) SetMetadata(value []byte) error { return d.SetNamedMetadata("", value) }

// SetNamedMetadata copies a value into an entry that [Format.Metadata] declares. An empty value removes the entry.
// After an error the draft is unchanged.
func (d Draft) SetNamedMetadata(name string, value []byte) error {
	h := d.header()
	if err := checkEntry(d.format().Metadata, name, len(value)); err != nil {
		return fmt.Errorf("set %w", err)
	}
	if len(value) > 0 || h.side != nil {
		side := h.ownSide()
		side.metadata = side.metadata.set(name, value)
	}
	return nil
}
