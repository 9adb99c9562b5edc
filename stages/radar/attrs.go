package radar

import (
	"fmt"
	"strconv"
)

// An attr binds an attribute of a stream format to a variable, which is an *int, *float64 or *bool.
type attr struct {
	key   string
	value any
}

func putAttrs(m map[string]string, attrs []attr) {
	for _, a := range attrs {
		switch v := a.value.(type) {
		case *int:
			m[a.key] = strconv.Itoa(*v)
		case *float64:
			m[a.key] = strconv.FormatFloat(*v, 'f', -1, 64)
		case *bool:
			m[a.key] = strconv.FormatBool(*v)
		}
	}
}

// getAttrs parses attributes into their variables. A missing attribute leaves its variable unchanged.
func getAttrs(m map[string]string, attrs []attr) (err error) {
	for _, a := range attrs {
		text, ok := m[a.key]
		if !ok {
			continue
		}
		switch v := a.value.(type) {
		case *int:
			*v, err = strconv.Atoi(text)
		case *float64:
			*v, err = strconv.ParseFloat(text, 64)
		case *bool:
			*v, err = strconv.ParseBool(text)
		}
		if err != nil {
			return fmt.Errorf("the attribute %s is %.40q, which is not a valid value", a.key, text)
		}
	}
	return nil
}
