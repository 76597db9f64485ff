"""One of each thing that a table's name does not tell."""

import os
import uuid

from django.contrib.contenttypes.fields import GenericForeignKey, GenericRelation
from django.contrib.contenttypes.models import ContentType
from django.core.serializers.json import DjangoJSONEncoder
from django.db import models


class Encrypted(models.TextField):
    """Salted, so that no two ciphertexts are alike."""

    def get_prep_value(self, value):
        return value and f"{os.urandom(4).hex()}:{value.encode().hex()}"

    def from_db_value(self, value, expression, connection):
        return value and bytes.fromhex(value.partition(":")[2]).decode()


class EncryptedInSql(models.TextField):
    def get_placeholder(self, value, compiler, connection):
        return "upper(%s)"


class Mood(models.TextChoices):
    GLAD = "g"
    SAD = "s"


class Thing(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    code = models.CharField(max_length=20, unique=True, null=True)
    note = models.CharField(max_length=20, db_column="remark")
    made = models.DateTimeField(auto_now_add=True)
    secret = Encrypted(null=True)
    mood = models.CharField(max_length=1, choices=Mood.choices, null=True)
    moment = models.DateTimeField(null=True)
    day = models.DateField(null=True)
    time = models.TimeField(null=True)
    span = models.DurationField(null=True)
    price = models.DecimalField(max_digits=8, decimal_places=2, null=True)
    ratio = models.FloatField(null=True)
    flag = models.BooleanField(null=True)
    data = models.BinaryField(null=True)
    address = models.GenericIPAddressField(null=True)
    document = models.JSONField(null=True)
    encoded = models.JSONField(null=True, encoder=DjangoJSONEncoder)
    file = models.FileField(null=True)
    other = models.ForeignKey("self", models.SET_NULL, null=True)

    class Meta:
        indexes = (models.Index(fields=["flag", "moment"], name="by_flag"),)


class Town(models.Model):
    name = models.CharField(max_length=50)
    motto = EncryptedInSql(null=True)


class Open(models.Manager):
    def get_queryset(self):
        return super().get_queryset().filter(closed=False)


class Place(models.Model):
    name = models.CharField(max_length=50)
    secret = Encrypted(null=True)
    closed = models.BooleanField(default=False)
    town = models.ForeignKey(Town, models.CASCADE, null=True)

    objects = Open()
    everything = models.Manager()


class OpenPlace(Place):
    class Meta:
        proxy = True


class AnyPlace(Place):
    anything = models.Manager()

    class Meta:
        proxy = True


class Restaurant(Place):
    dish = models.CharField(max_length=50, default="soup")

    def sign(self):
        return f"{self.name}: {self.dish}"


class Pizzeria(Restaurant):
    ovens = models.IntegerField(default=1)


class Tag(models.Model):
    content_type = models.ForeignKey(ContentType, models.CASCADE)
    object_id = models.IntegerField()
    target = GenericForeignKey()


class Photo(models.Model):
    tags = GenericRelation(Tag)


class Post(models.Model):
    pass


class Comment(models.Model):
    post = models.ForeignKey(Post, models.CASCADE, db_constraint=False)
