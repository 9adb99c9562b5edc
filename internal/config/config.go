// Package config defines each stream option once, for all of Penstock's front ends: the Go API, the commands' flags,
// and the C and Python libraries. So they accept the same values, and each names an option in its own syntax.
//
//	options.go   the table of options, with their names, ranges and help
//	parse.go     the parsers that the table uses
//	config.go    the types: Option, Syntax, Values and Error
//	stageopts/   converts parsed Values to the options of package stages
//	process/     parses the list of stages in --process
//
// To add an option:
//
//  1. Add it to the table in options.go, and to one of the lists there.
//  2. Give it a field in stream.Config (internal/stream/config.go), or in link.Options if only the links need it.
//  3. Add the Go function that sets the field to stages/options.go, and call that from package stageopts.
//  4. Add its keyword to the Python package: to the signature, and to the dictionary that the function passes on.
//  5. Document the flag in docs/reference/commands.md.
package config

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/penstock-go/penstock/internal/stream/control"
)

// An Option describes one setting. Its value is a string, unless it has a Parser or is a Switch.
type Option struct {
	Name string // of the flag, without the dashes
	Go   string // how a Go program sets it
	Help string // for --help; a word in backquotes names the flag's value

	Parser  Parser
	Choices []string // the only values allowed, in lower case
	List    bool     // it may be repeated, or have several values separated by commas
	Switch  bool     // its value is a bool

	ZeroIsDefault bool   // Go's zero value selects the default, as leaving the flag out does
	Variable      string // the environment variable that is read if the option is not given
	Secret        bool   // the value, or the user part of a URL, must not be shown
}

// A Syntax is the way that one front end writes options.
type Syntax int

// The syntaxes.
const (
	Go       Syntax = iota // stages.TrafficClass(96)
	Flags                  // --traffic-class 96
	Keywords               // traffic_class=96, in C and Python; times are in seconds
)

// Name returns the option's name in this syntax.
func (s Syntax) Name(o *Option) string {
	switch s {
	case Flags:
		return "--" + o.Name
	case Keywords:
		return strings.ReplaceAll(o.Name, "-", "_")
	}
	return cmp.Or(o.Go, o.Variable)
}

// An Error is a mistake in the options or arguments. The commands exit 2 for it, C returns PENSTOCK_INVALID,
// and Python raises ValueError.
type Error struct {
	Syntax Syntax
	Option *Option // nil if no single value is at fault
	Value  string
	Reason string
}

// Errorf returns an [Error] that is about no single value.
func Errorf(format string, args ...any) error { return &Error{Reason: fmt.Sprintf(format, args...)} }

func (e *Error) Error() string {
	if e.Option == nil {
		return e.Reason
	}
	format := map[Syntax]string{Go: "%s(%s): %s", Flags: "%s %s: %s", Keywords: "%s=%s: %s"}[e.Syntax]
	return fmt.Sprintf(format, e.Syntax.Name(e.Option), control.Printable(e.Value, 100), e.Reason)
}

// Values holds the parsed options that one front end was given. Copies of it share their contents.
type Values struct {
	Syntax Syntax
	given  map[*Option][]any
}

// NewValues returns an empty set of values.
func NewValues(s Syntax) Values { return Values{s, map[*Option][]any{}} }

// Set parses a value of the option, and stores it. A flag with an empty choice, as from an unset shell variable,
// leaves the option unset.
func (v Values) Set(o *Option, text string) error {
	items := []string{text}
	if o.List {
		items = strings.Split(text, ",")
	}
	for _, item := range items {
		if item == "" && o.Choices != nil && v.Syntax == Flags {
			continue
		}
		value, err := o.Parse(v.Syntax, item)
		if err != nil {
			return err
		}
		v.given[o] = append(v.given[o], value)
	}
	return nil
}

// Has reports whether the option was given.
func (v Values) Has(o *Option) bool { return len(v.given[o]) > 0 }

// All returns every value that the option was given. It panics if T is not the option's type.
func All[T any](v Values, o *Option) (all []T) {
	for _, value := range v.given[o] {
		all = append(all, value.(T))
	}
	return all
}

// Get returns the last value that the option was given, or else the zero value.
func Get[T any](v Values, o *Option) (last T) {
	if all := All[T](v, o); len(all) > 0 {
		last = all[len(all)-1]
	}
	return last
}
