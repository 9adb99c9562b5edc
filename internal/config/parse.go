package config

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// A Parser converts an option's text to its value. Its error says what to give, and does not name the option.
type Parser func(s Syntax, text string) (any, error)

// Parse converts one value of the option. Its error is an [*Error].
func (o *Option) Parse(s Syntax, text string) (value any, err error) {
	switch {
	case o.Parser != nil:
		value, err = o.Parser(s, text)
	case o.Switch:
		if value, err = strconv.ParseBool(strings.ToLower(text)); err != nil {
			err = errors.New("choose true or false")
		}
	case o.Choices != nil:
		value, err = parseChoice(o.Choices, strings.ToLower(text))
	default:
		value = text
	}
	if err != nil {
		return nil, &Error{s, o, text, err.Error()}
	}
	return value, nil
}

func parseChoice(choices []string, text string) (string, error) {
	if slices.Contains(choices, text) {
		return text, nil
	}
	if last := len(choices) - 1; last > 0 {
		return "", fmt.Errorf("choose %s or %s", strings.Join(choices[:last], ", "), choices[last])
	}
	return "", fmt.Errorf("the only choice is %s", choices[0])
}

// Number is the types that [Between] can parse.
type Number interface {
	int | uint64 | float64 | time.Duration
}

// NoLimit is the upper end of a range that has none.
const NoLimit = 0

// Between returns a parser for a number or a time from least to most, inclusive.
func Between[T Number](least, most T) Parser {
	return func(s Syntax, text string) (any, error) {
		var value T
		var err error
		what := "a whole number"
		switch p := any(&value).(type) {
		case *time.Duration:
			if s == Keywords {
				return parseSeconds(text, time.Duration(least), time.Duration(most))
			}
			what = "a time"
			if *p, err = time.ParseDuration(text); err != nil {
				return nil, errors.New("give a time with its unit, such as 5s or 250ms")
			}
		case *float64:
			what = "a number"
			*p, err = parseFraction(text)
		default:
			_, err = fmt.Sscanln(text, p) // like package flag, this accepts 0x60
		}
		switch {
		case err == nil && value >= least && (value <= most || most == NoLimit):
			return value, nil
		case most == NoLimit:
			return nil, fmt.Errorf("give %s of at least %v", what, least)
		}
		return nil, fmt.Errorf("give %s from %v to %v", what, least, most)
	}
}

// parseFraction parses a number, or a ratio such as 30000/1001.
func parseFraction(text string) (float64, error) {
	above, below, isRatio := strings.Cut(text, "/")
	num, err := strconv.ParseFloat(above, 64)
	if err != nil || !isRatio {
		return num, err
	}
	den, err := strconv.ParseFloat(below, 64)
	if err == nil && den <= 0 {
		err = strconv.ErrRange
	}
	return num / den, err
}

// parseSeconds always refuses 0. To a Python caller that means "do not wait", but to a stream it means "no timeout".
func parseSeconds(text string, least, most time.Duration) (time.Duration, error) {
	if most == NoLimit {
		most = 1e9 * time.Second
	}
	low, high := max(least, time.Millisecond).Seconds(), most.Seconds()
	if s, err := strconv.ParseFloat(text, 64); err == nil && s >= low && s <= high {
		return time.Duration(s * float64(time.Second)), nil
	}
	return 0, fmt.Errorf("give a number of seconds from %v to %v", low, high)
}

// parsePKey parses a partition key. Its top bit does not name a partition, and partition 0 is invalid.
func parsePKey(s Syntax, text string) (any, error) {
	key, err := Between(1, 0xffff)(s, text)
	if err != nil || key == 0x8000 {
		return nil, errors.New("give a partition key from 0x0001 to 0xffff, other than 0x8000; without 0x, a number is decimal")
	}
	return key, nil
}

var sizeUnits = map[string]float64{
	"": 1, "b": 1, "kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40,
	"k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40, // as docker reads them
}

// parseSize parses a number of bytes, with an optional unit.
func parseSize(_ Syntax, text string) (any, error) {
	text = strings.ToLower(text)
	number := strings.TrimRight(text, "kmgtib")
	n, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if n *= sizeUnits[text[len(number):]]; err == nil && n >= 1 && n <= min(1<<50, math.MaxInt) {
		return int(n), nil
	}
	return nil, errors.New("give a size from 1 byte to 1024TiB, such as 512MiB or 8GB")
}
