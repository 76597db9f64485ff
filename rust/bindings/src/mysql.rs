//! The rows of a result in MySQL's text protocol, as tuples. `_mysql/wire.py` reads the socket.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyInt, PyString, PyTuple};

const HEADER: usize = 4;
const NULL: u8 = 0xFB;
/// A payload of this length goes on in the next packet.
const LONGEST_PAYLOAD: usize = 0xFF_FFFF;
/// A shorter payload that starts with this, or more, is the result's end or an error.
const END: u8 = 0xFE;

/// What makes a column's value. Python names it by `int`, `str`, `bytes`, or a function of text.
enum Reader<'py> {
    Integer,
    Text,
    Bytes,
    Other(Bound<'py, PyAny>),
}

impl<'py> Reader<'py> {
    fn named(name: Bound<'py, PyAny>) -> Self {
        let py = name.py();
        if name.is(py.get_type::<PyInt>()) {
            Self::Integer
        } else if name.is(py.get_type::<PyString>()) {
            Self::Text
        } else if name.is(py.get_type::<PyBytes>()) {
            Self::Bytes
        } else {
            Self::Other(name)
        }
    }

    fn read(&self, py: Python<'py>, data: &[u8]) -> PyResult<Bound<'py, PyAny>> {
        match self {
            Self::Integer => match integer(data) {
                Some(number) => Ok(PyInt::new(py, number).into_any()),
                None => py.get_type::<PyInt>().call1((data,)),
            },
            Self::Text => Ok(PyString::from_bytes(py, data)?.into_any()),
            Self::Bytes => Ok(PyBytes::new(py, data).into_any()),
            Self::Other(read) => read.call1((PyString::from_bytes(py, data)?,)),
        }
    }
}

/// Up to `most` rows from the packets at `start`, and where the last of them ends.
///
/// It stops before a packet that is incomplete, that goes on in another, or that is no row.
#[pyfunction]
#[pyo3(signature = (readers, packets, start, most, /))]
pub fn mysql_rows<'py>(
    readers: &Bound<'py, PyTuple>,
    packets: &[u8],
    mut start: usize,
    most: usize,
) -> PyResult<(Vec<Bound<'py, PyTuple>>, usize)> {
    let (py, mut rows, mut values) = (readers.py(), Vec::new(), Vec::new());
    let readers: Vec<_> = readers.iter().map(Reader::named).collect();
    while rows.len() < most
        && let Some(payload) = packets.get(start..).and_then(whole_row)
    {
        rows.push(row(py, &readers, payload, &mut values)?);
        start += HEADER + payload.len();
    }
    Ok((rows, start))
}

/// The row in one payload, whatever its length.
#[pyfunction]
#[pyo3(signature = (readers, payload, /))]
pub fn mysql_row<'py>(
    readers: &Bound<'py, PyTuple>,
    payload: &[u8],
) -> PyResult<Bound<'py, PyTuple>> {
    let named: Vec<_> = readers.iter().map(Reader::named).collect();
    row(readers.py(), &named, payload, &mut Vec::new())
}

fn whole_row(packets: &[u8]) -> Option<&[u8]> {
    let (header, rest) = packets.split_at_checked(HEADER)?;
    let payload = rest.get(..little_endian(&header[..3]))?;
    (*payload.first()? < END && payload.len() < LONGEST_PAYLOAD).then_some(payload)
}

/// `values` is empty, and is only there to be used again.
fn row<'py>(
    py: Python<'py>,
    readers: &[Reader<'py>],
    mut payload: &[u8],
    values: &mut Vec<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyTuple>> {
    for reader in readers {
        let data = take_value(&mut payload)
            .ok_or_else(|| PyValueError::new_err("the server sent a row that is cut short"))?;
        values.push(match data {
            Some(data) => reader.read(py, data)?,
            None => py.None().into_bound(py),
        });
    }
    PyTuple::new(py, values.drain(..))
}

/// The next value's bytes, or within that None for NULL.
fn take_value<'a>(payload: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let length = match *payload.split_off_first()? {
        NULL => return Some(None),
        0xFC => little_endian(payload.split_off(..2)?),
        0xFD => little_endian(payload.split_off(..3)?),
        0xFE => little_endian(payload.split_off(..8)?),
        short => short.into(),
    };
    payload.split_off(..length).map(Some)
}

fn little_endian(bytes: &[u8]) -> usize {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | usize::from(byte))
}

fn integer(data: &[u8]) -> Option<i64> {
    str::from_utf8(data).ok()?.parse().ok()
}
