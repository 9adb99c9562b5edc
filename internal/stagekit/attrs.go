package stagekit

import (
	"fmt"
	"strconv"
)

// Attrs binds the attributes of a stream format, by key, to variables of type *int, *float64, *bool or *string.
type Attrs map[string]any

// Encode returns the variables as a format's attributes.
func (a Attrs) Encode() map[string]string {
	encoded := map[string]string{}
	for key, variable := range a {
		switch v := variable.(type) {
		case *int:
			encoded[key] = strconv.Itoa(*v)
		case *float64:
			encoded[key] = strconv.FormatFloat(*v, 'f', -1, 64)
		case *bool:
			encoded[key] = strconv.FormatBool(*v)
		case *string:
			encoded[key] = *v
		}
	}
	return encoded
}

// Decode parses a format's attributes into the variables. A missing attribute leaves its variable unchanged.
func (a Attrs) Decode(encoded map[string]string) (err error) {
	for key, text := range encoded {
		switch v := a[key].(type) {
		case *int:
			*v, err = strconv.Atoi(text)
		case *float64:
			*v, err = strconv.ParseFloat(text, 64)
		case *bool:
			*v, err = strconv.ParseBool(text)
		case *string:
			*v = text
		}
		if err != nil {
			return fmt.Errorf("the attribute %s is %.40q, which is not a valid value", key, text)
		}
	}
	return nil
}
