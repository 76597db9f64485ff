from django.db import models


class Customer(models.Model):
    first = models.CharField(max_length=50)
    last = models.CharField(max_length=50)
    full_name = models.CharField(max_length=101, null=True)
    phone = models.CharField(max_length=30)
    score = models.IntegerField(null=True)
